"""Puts an engine together: topology, device, memory and combine."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import checks
from ..combine.world import library_name, load_mpi, world
from ..errors import Error, InvalidRequest, Unavailable
from ..kernels.abi import BLOCK_BYTES
from ..settings import Settings
from ..sizes import format_size
from .resources import why_no_gpu

if TYPE_CHECKING:
    from ..combine.topology import Topology
    from .core import Core

log = logging.getLogger(__name__)


def start(comm: Any, settings: Settings) -> "Core":
    comm = world() if comm is None else comm
    if not isinstance(comm, load_mpi().Intracomm) or not comm:
        raise InvalidRequest(f"comm must be an mpi4py communicator that includes this rank, not {checks.shown(comm)}")
    # These import mpi4py.MPI, which has to wait until `world` has had its say.
    from ..combine.host import HostTree
    from ..combine.topology import Topology
    from .backend import Backend
    from .core import Core

    topology = Topology(comm, settings.ranks_per_node, settings.rank_timeout)
    _check_agreement(topology, settings)
    if state_dir := settings.state_dir:
        topology.together(lambda: _make(state_dir))
    backend_class: type[Backend]
    if _uses_gpus(topology, settings.device_kind):
        from .cuda import CudaBackend as backend_class
    else:
        from .cpu import CpuBackend as backend_class
    backend = backend_class(topology, HostTree(topology), settings)
    if topology.rank == 0:
        ranks = f"{topology.size} rank(s) on {topology.nodes} node(s) under {library_name()}"
        cache = format_size(backend.capacity * BLOCK_BYTES)
        log.info("%s; rank 0 runs on %s with a cache of %s", ranks, backend.description, cache)
        log.info("combine: %s (%s)", *backend.combine_path)
    core = Core(topology, backend, state_dir)
    if settings.restore:
        try:
            core.run_transfer(core.storage.claim_checkpoints(restore=True))
        except Error:
            core.shut_down()
            raise
    return core


def _check_agreement(topology: "Topology", settings: Settings) -> None:
    shared: dict[str, Any] = {
        "device": settings.device_kind,
        "ranks_per_node": settings.ranks_per_node,
        "combine": settings.combine,
    }
    shared |= {"state_dir": settings.state_dir and str(settings.state_dir), "restore": settings.restore}
    for rank, theirs in enumerate(topology.gather(shared)):
        if theirs != shared:
            raise InvalidRequest(f"ranks must agree on these flags, but rank {rank} has {theirs} against {shared}")


def _make(state_dir: Path) -> None:
    try:
        state_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidRequest(f"cannot use {state_dir} as the state directory ({error.strerror})") from error


def _uses_gpus(topology: "Topology", device: str) -> bool:
    if device == "cpu":
        return False
    reasons = topology.gather(why_no_gpu())
    lacking = next((rank for rank, reason in enumerate(reasons) if reason), None)
    if lacking is None:
        return True
    if device == "cuda" or not all(reasons):
        raise Unavailable(f"rank {lacking} cannot use a GPU: {reasons[lacking]}. Mend that, or choose device cpu")
    if topology.rank == 0:
        log.info("running on CPUs: %s", reasons[0])
    return False
