"""Chooses a rank's GPU, and makes it the current one for the length of a call."""

import cupy
from cupy.cuda import driver, runtime

from ...comm import world
from ...comm.topology import Topology
from ...errors import Unavailable
from .. import resources


class Device:
    def __init__(self, topology: Topology, index: int | None) -> None:
        launched = topology.gather(world.host_rank(), topology.host)
        by_rank = resources.choose_gpu(topology.host.rank, launched, runtime.getDeviceCount())
        self.index, self._callers_context = by_rank if index is None else index, 0
        self.name = topology.together(self._open)
        bus = cupy.cuda.Device().pci_bus_id
        self.sharers = topology.gather(bus, topology.host).count(bus)  # So many ranks use this GPU.

    def _open(self) -> str:
        """Also leaves the GPU current, so that the caller's arrays land on it."""
        try:
            runtime.setDevice(self.index)
            properties = runtime.getDeviceProperties(self.index)
            toolkit = cupy.cuda.nvrtc.getVersion()
        except (RuntimeError, OSError) as error:
            raise Unavailable(f"cannot use GPU {self.index}: {error}") from error
        name, arch = properties["name"].decode(), 10 * properties["major"] + properties["minor"]
        if arch < 70 or arch not in cupy.cuda.nvrtc.getSupportedArchs():
            raise Unavailable(
                f"cannot compile for {name} (sm_{arch}) with CUDA {toolkit[0]}.{toolkit[1]}: treedecode needs a V100 "
                "or later, and a V100 needs the extra cuda12"
            )
        return name

    def enter(self) -> None:
        """Remembers the caller's context. A new thread has none, and going back to its device would create one."""
        if runtime.getDevice() != self.index:
            self._callers_context = driver.ctxGetCurrent()
        runtime.setDevice(self.index)

    def leave(self) -> None:
        if self._callers_context:
            driver.ctxSetCurrent(self._callers_context)
            self._callers_context = 0
