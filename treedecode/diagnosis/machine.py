"""What each rank runs on, and what is amiss with that."""

import collections
import os
import shutil
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..engine import resources

Facts = dict[str, Any]


class Finding(NamedTuple):
    is_problem: bool  # else it only costs speed
    cause: str
    cure: str


def facts(device: str) -> Facts:
    """Of this rank, as plain values."""
    found: Facts = {"host": socket.gethostname(), "cores": sorted(os.sched_getaffinity(0)), "gpu": None}
    found["allowed_cores"] = resources.allowed_cores()
    found["unused_gpu"] = shutil.which("nvidia-smi") and resources.why_no_gpu()
    if device != "cpu":
        import cupy

        runtime, own = cupy.cuda.runtime, cupy.cuda.Device(int(device.partition(":")[2]))
        visible = range(runtime.getDeviceCount())
        found["gpu"], found["visible_gpus"] = own.pci_bus_id, len(visible)
        found["peers"] = [other for other in visible if other != own.id and runtime.deviceCanAccessPeer(own.id, other)]
    return found


def findings(everyones: list[Facts], wants_gpus: bool) -> Iterator[Finding]:
    hosts = collections.defaultdict(list)
    for rank in everyones:
        hosts[rank["host"]].append(rank)
    for host, ranks in hosts.items():
        if wants_gpus and (reason := ranks[0]["unused_gpu"]):
            cure = "install the extra cuda12 or cuda13 and run where the job has GPUs, or pass --device cpu"
            yield Finding(True, f"{host} has NVIDIA's driver, but {reason}", cure)
        yield from _of_cores(host, ranks)
        if ranks[0]["gpu"]:
            yield from _of_gpus(host, ranks)


def _of_cores(host: str, ranks: list[Facts]) -> Iterator[Finding]:
    used, allowed = len(set().union(*(rank["cores"] for rank in ranks))), ranks[0]["allowed_cores"]
    if used < len(ranks):
        cause = f"{len(ranks)} ranks share {used} core(s) on {host}, and wait for each other"
        yield Finding(False, cause, "start fewer ranks, or ask for more cores (--cpus-per-task)")
    elif used < allowed and not ranks[0]["gpu"]:
        cause = f"the ranks on {host} are bound to {used} of the {allowed} cores that they may use"
        yield Finding(False, cause, "use `mpirun --bind-to none` or `srun --cpus-per-task`")


def _of_gpus(host: str, ranks: list[Facts]) -> Iterator[Finding]:
    used, visible = len({rank["gpu"] for rank in ranks}), ranks[0]["visible_gpus"]
    if used < len(ranks):
        cause = f"{len(ranks)} ranks share {used} GPU(s) on {host}"
        yield Finding(False, cause, "start one rank per GPU, or else run CUDA MPS (`nvidia-cuda-mps-control -d`)")
    if used < visible:
        yield Finding(False, f"only {used} of the {visible} GPUs on {host} are used", "start one rank per GPU")
    if used > visible:
        cure = "ask for GPUs per node, not per task (--gres or --gpus), and pass --gpu-bind=none"
        yield Finding(True, f"the ranks on {host} cannot see each other's GPUs, so they merge through the host", cure)
    elif any(len(rank["peers"]) < used - 1 for rank in ranks):
        cure = "choose GPUs that `nvidia-smi topo -p2p r` shows as peers"
        yield Finding(False, f"some GPUs on {host} have no peer access, so they merge through the host", cure)
