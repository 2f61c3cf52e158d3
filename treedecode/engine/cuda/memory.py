"""A GPU rank's cache and page tables."""

import itertools

import cupy
import numpy as np
from cupy.cuda import runtime

from ...cache.pool import Table
from ...comm.topology import Topology
from ...errors import Unavailable
from ...kernels.abi import BLOCK_BYTES
from ...sizes import format_size
from .. import resources
from .device import Device
from .streams import Streams

TO_GPU, TO_HOST = runtime.memcpyHostToDevice, runtime.memcpyDeviceToHost
MARGIN_BYTES = BLOCK_BYTES  # The prefill kernel's tensor maps begin before the first block, and that must be mapped.


class DeviceTable(Table):
    """`allocator` is the engine's own. All of its work is in one order, so what it frees can be reused at once."""

    def __init__(self, rows: int, allocator: cupy.cuda.MemoryPool, streams: Streams) -> None:
        super().__init__(rows)
        self._allocator, self._streams = allocator, streams

    def _publish(self, start: int, stop: int, moved: bool) -> None:
        if moved:
            self._memory = self._allocator.malloc(self._values.nbytes)
            self.address, self._host_address = self._memory.ptr, self._values.ctypes.data
        target, source, size = self.address + 4 * start, self._host_address + 4 * start, 4 * (stop - start)
        rows, pitch, stream = len(self._values), 4 * self.stride, self._streams.current
        if rows == 1:
            runtime.memcpyAsync(target, source, size, TO_GPU, stream)
        else:
            runtime.memcpy2DAsync(target, pitch, source, pitch, size, rows, TO_GPU, stream)


class GpuMemory:
    def __init__(self, topology: Topology, device: Device, streams: Streams, wanted_bytes: int | None) -> None:
        self._device, self._streams, self._tables = device, streams, cupy.cuda.MemoryPool()
        self._copies = cupy.cuda.Stream(non_blocking=True)  # Snapshots move their blocks on this, from any thread.
        free = runtime.memGetInfo()[0]
        topology.gather(None)  # Nobody takes memory before all have looked.
        self.is_default_size = not wanted_bytes
        self.capacity = (wanted_bytes or int(resources.MEMORY_SHARES["cuda"] * free / device.sharers)) // BLOCK_BYTES
        self._blocks = topology.together(lambda: self._allocate(free))
        self.address = self._blocks.ptr + MARGIN_BYTES

    def _allocate(self, free: int) -> cupy.cuda.Memory:
        try:
            return cupy.cuda.Memory(MARGIN_BYTES + self.capacity * BLOCK_BYTES)
        except runtime.CUDARuntimeError as error:
            raise Unavailable(
                f"cannot take a cache of {format_size(self.capacity * BLOCK_BYTES)} on GPU {self._device.index}, where "
                f"{format_size(free)} is free for {self._device.sharers} rank(s): lower cache_size"
            ) from error

    def shrink(self, capacity: int, kept_blocks: int) -> None:
        """The blocks wait on the host, because the GPU has no room for both pools."""
        runtime.deviceSynchronize()
        kept = np.arange(kept_blocks)
        contents = self.read_blocks(kept) if kept_blocks else None
        del self._blocks
        self.capacity = capacity
        self._blocks = self._allocate(runtime.memGetInfo()[0])
        self.address = self._blocks.ptr + MARGIN_BYTES
        if contents is not None:
            self.write_blocks(kept, contents)

    def new_table(self, rows: int) -> Table:
        return DeviceTable(rows, self._tables, self._streams)

    def copy_block(self, source: int, target: int) -> None:
        addresses = self.address + target * BLOCK_BYTES, self.address + source * BLOCK_BYTES
        runtime.memcpyAsync(*addresses, BLOCK_BYTES, runtime.memcpyDeviceToDevice, self._streams.current)

    def synchronize(self) -> None:
        runtime.streamSynchronize(self._streams.current)

    def read_blocks(self, blocks: np.ndarray) -> np.ndarray:
        contents = np.empty((len(blocks), BLOCK_BYTES), np.uint8)
        for on_gpu, on_host, size in self._stretches(blocks, contents):
            runtime.memcpyAsync(on_host, on_gpu, size, TO_HOST, self._copies.ptr)
        runtime.streamSynchronize(self._copies.ptr)
        return contents

    def write_blocks(self, blocks: np.ndarray, contents: np.ndarray) -> None:
        if spare := BLOCK_BYTES - contents.shape[1]:
            contents = np.pad(contents, [(0, 0), (0, spare)])
        for on_gpu, on_host, size in self._stretches(blocks, contents):
            runtime.memcpyAsync(on_gpu, on_host, size, TO_GPU, self._copies.ptr)
        runtime.streamSynchronize(self._copies.ptr)

    def _stretches(self, blocks: np.ndarray, contents: np.ndarray) -> list[tuple[int, int, int]]:
        """Adjacent blocks go in one copy."""
        runtime.setDevice(self._device.index)
        bounds, size = [0, *(np.flatnonzero(np.diff(blocks) != 1) + 1).tolist(), len(blocks)], BLOCK_BYTES
        return [
            (self.address + int(blocks[first]) * size, contents.ctypes.data + first * size, (stop - first) * size)
            for first, stop in itertools.pairwise(bounds)
        ]

    def close(self) -> None:
        del self._blocks
        self._tables.free_all_blocks()
