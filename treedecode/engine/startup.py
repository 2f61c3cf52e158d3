"""Puts an engine together: topology, device, memory and combine."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import checks
from ..comm.mesh import Mesh
from ..comm.world import library_name, load_mpi, world
from ..errors import Error, InvalidRequest, Unavailable
from ..kernels.abi import BLOCK_BYTES
from ..settings import Settings
from ..sizes import format_size
from .resources import why_no_gpu

if TYPE_CHECKING:
    from ..comm.groups import Groups
    from ..comm.topology import Topology
    from .backend import Backend
    from .core import Core

log = logging.getLogger(__name__)


def start(comm: Any, settings: Settings) -> "Core":
    comm = world() if comm is None else comm
    if not isinstance(comm, load_mpi().Intracomm) or not comm:
        raise InvalidRequest(f"comm must be an mpi4py communicator that includes this rank, not {checks.shown(comm)}")
    # These import mpi4py.MPI, which must not happen before `world` has configured and initialized MPI.
    from ..comm.groups import Groups
    from ..comm.topology import Topology
    from .core import Core

    topology = Topology(comm, settings.ranks_per_node, settings.rank_timeout)
    _check_agreement(topology, settings)
    if state_dir := settings.state_dir:
        topology.together(lambda: _make_state_dir(state_dir))
    mesh, groups = _make_mesh(topology, settings), Groups(topology)
    backend = _make_backend(groups, mesh, settings)
    if topology.rank == 0:
        ranks = f"{topology.size} rank(s) on {topology.nodes} node(s) under {library_name()}"
        cache = format_size(backend.memory.capacity * BLOCK_BYTES)
        log.info("%s; rank 0 runs on %s with a cache of %s", ranks, backend.description, cache)
        log.info("combine: %s (%s)", *backend.combine_path)
    core = Core(groups, backend, state_dir)
    if settings.restore:
        try:
            core.run_transfer(core.storage.claim_checkpoints(restore=True))
        except Error:
            core.shut_down()
            raise
    return core


def _make_backend(groups: "Groups", mesh: Mesh, settings: Settings) -> "Backend":
    own, mixed = groups.axes(mesh, mixed=False), groups.axes(mesh, mixed=True)
    if not mesh.has_spares:
        return _backend_class(groups.topology, settings.device_kind)(mesh, own, mixed, settings)
    # Each kind of rank takes the flags that are meant for it.
    if mesh.is_spare:
        settings = dataclasses.replace(settings, device="cpu", combine="auto")
    else:
        kernel = settings.kernel if settings.kernel == "portable" else "auto"
        device = "cuda" if settings.device == "auto" else settings.device
        settings = dataclasses.replace(settings, device=device, threads=None, kernel=kernel)
    return groups.topology.together(
        lambda: _backend_class(own.ranks.topology, settings.device_kind)(mesh, own, mixed, settings)
    )


def _make_mesh(topology: "Topology", settings: Settings) -> Mesh:
    smallest, groups = min(topology.gather(topology.node.size)), settings.head_groups
    if settings.cpu_ranks >= smallest:
        raise InvalidRequest(f"cpu_ranks is {settings.cpu_ranks}, which leaves no GPU rank on a node of {smallest}")
    kinds = topology.gather(topology.node.rank >= topology.node.size - settings.cpu_ranks)
    counts = [kinds.count(kind) for kind in sorted(set(kinds))]
    if any(count % groups for count in counts):
        raise InvalidRequest(f"head_groups must divide the {' and the '.join(map(str, counts))} ranks, and is {groups}")
    return Mesh.even(topology.rank, groups, kinds)


def _backend_class(topology: "Topology", device: str) -> Callable[..., "Backend"]:
    if _uses_gpus(topology, device):
        from .cuda.backend import CudaBackend

        return CudaBackend
    from .cpu.backend import CpuBackend

    return CpuBackend


def _check_agreement(topology: "Topology", settings: Settings) -> None:
    shared: dict[str, Any] = {"device": settings.device_kind}
    shared |= {name: getattr(settings, name) for name in ("ranks_per_node", "combine", "head_groups", "cpu_ranks")}
    shared |= {"state_dir": settings.state_dir and str(settings.state_dir), "restore": settings.restore}
    for rank, theirs in enumerate(topology.gather(shared)):
        if theirs != shared:
            raise InvalidRequest(f"ranks must agree on these flags, but rank {rank} has {theirs} against {shared}")


def _make_state_dir(state_dir: Path) -> None:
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
