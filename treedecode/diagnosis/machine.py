"""Finds out which cores and GPUs each rank has, and what is wrong with that."""

import collections
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from ..engine import resources


class Finding(NamedTuple):
    is_problem: bool  # If false, it is a warning about something that only costs speed.
    cause: str
    fix: str


class Hardware(NamedTuple):
    """What one rank runs on. GPUs are named by their PCI address, since ranks may number them differently."""

    host: str
    cores: list[int]
    allowed_cores: int
    why_gpu_is_unusable: str | None
    gpu: str | None
    visible_gpus: list[str]
    peer_gpus: list[str]


def detect(device: str) -> Hardware:
    gpu, visible, peers = None, [], []
    if device != "cpu":
        from cupy import cuda

        own, count = int(device.partition(":")[2]), cuda.runtime.getDeviceCount()
        visible = [cuda.Device(index).pci_bus_id for index in range(count)]
        peers = [visible[i] for i in range(count) if i != own and cuda.runtime.deviceCanAccessPeer(own, i)]
        gpu = visible[own]
    reason = resources.why_no_gpu() if not gpu and _job_has_a_gpu() else None
    cores = sorted(os.sched_getaffinity(0))
    return Hardware(socket.gethostname(), cores, resources.allowed_cores(), reason, gpu, visible, peers)


def _job_has_a_gpu() -> bool:
    """Slurm hides the GPUs that a job did not ask for, through control groups or through CUDA_VISIBLE_DEVICES."""
    # Slurm leaves the variable unset in a job without GPUs, whose node may well have nvidia-smi but no driver.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "" if "SLURM_JOB_ID" in os.environ else "all")
    if visible in ("", "-1", "NoDevFiles") or not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True)
    # A broken driver lists nothing either, but then the output does not say that there are no devices.
    return "no devices" not in (listing.stdout + listing.stderr).lower()


def findings(all_ranks: list[Hardware], wants_gpus: bool, merges_on_host: bool) -> Iterator[Finding]:
    hosts = collections.defaultdict(list)
    for rank in all_ranks:
        hosts[rank.host].append(rank)
    for host, ranks in hosts.items():
        if wants_gpus and (reason := ranks[0].why_gpu_is_unusable):
            fix = "install the extra cuda12 or cuda13 and run where the job has GPUs, or pass --device cpu"
            yield Finding(True, f"{host} has NVIDIA's driver, but {reason}", fix)
        yield from _core_findings(host, ranks)
        if ranks[0].gpu:
            yield from _gpu_findings(host, ranks, merges_on_host)


def _core_findings(host: str, ranks: list[Hardware]) -> Iterator[Finding]:
    used, allowed = len({core for rank in ranks for core in rank.cores}), ranks[0].allowed_cores
    if used < len(ranks):
        cause = f"{len(ranks)} ranks share {used} core(s) on {host}, so they wait for each other"
        yield Finding(False, cause, "start fewer ranks, or ask for more cores (--cpus-per-task)")
    elif used < allowed and not ranks[0].gpu:
        cause = f"the ranks on {host} are bound to {used} of the {allowed} cores that they may use"
        yield Finding(False, cause, "use `mpirun --bind-to none` or `srun --cpus-per-task`")


def _gpu_findings(host: str, ranks: list[Hardware], merges_on_host: bool) -> Iterator[Finding]:
    used, visible = {rank.gpu for rank in ranks}, {gpu for rank in ranks for gpu in rank.visible_gpus}
    if len(used) < len(ranks):
        cause = f"{len(ranks)} ranks share {len(used)} GPU(s) on {host}"
        yield Finding(False, cause, "start one rank per GPU, or else run CUDA MPS (`nvidia-cuda-mps-control -d`)")
    if len(used) < len(visible):
        cause = f"only {len(used)} of the {len(visible)} GPUs on {host} are used"
        yield Finding(False, cause, "start one rank per GPU")
    if not merges_on_host:  # Groups of peers are enough to merge on the GPUs, as on a node of eight V100s.
        return
    slower = "so their results are merged through host memory, which is slower"
    if any(used - {*rank.visible_gpus} for rank in ranks):
        fix = "ask for GPUs per node, not per task (--gres or --gpus), and pass --gpu-bind=none"
        yield Finding(False, f"the ranks on {host} cannot see each other's GPUs, {slower}", fix)
    elif any(used - {rank.gpu, *rank.peer_gpus} for rank in ranks):
        fix = "choose GPUs that `nvidia-smi topo -p2p r` shows as peers, if the machine has any"
        yield Finding(False, f"too few of the GPUs on {host} can access each other's memory, {slower}", fix)
