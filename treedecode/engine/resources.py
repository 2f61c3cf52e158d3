"""Finds the cores, the memory and the GPU that a rank may use."""

import atexit
import collections
import contextlib
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMORY_SHARES = {"cuda": 0.75, "cpu": 0.5}  # By default a cache takes this share of the free memory.
MOST_FOR_WEIGHTS = 0.9  # Weights that take a larger share leave no room for the activations.


def _ensure_cupy_cache_dir() -> None:
    """Moves CuPy's kernel cache if the home directory is read-only or full, since importing CuPy would then fail."""
    if "CUPY_CACHE_DIR" in os.environ or not importlib.util.find_spec("cupy"):
        return
    try:
        os.makedirs(os.path.expanduser("~/.cupy/kernel_cache"), exist_ok=True)
    except OSError:
        os.environ["CUPY_CACHE_DIR"] = directory = tempfile.mkdtemp(prefix="treedecode-cupy-")
        atexit.register(shutil.rmtree, directory, ignore_errors=True)


def why_no_gpu() -> str | None:
    _ensure_cupy_cache_dir()
    try:
        import cupy
    except ImportError as error:
        reason = str(error).strip().splitlines()[0] if error.name != "cupy" else "it is not installed"
        return f"CuPy cannot be imported ({reason}); the extras cuda12 and cuda13 install it"
    try:
        return None if cupy.cuda.runtime.getDeviceCount() else "CUDA sees no device"
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return f"CUDA sees no device ({error})"


def choose_gpu(host_rank: int, launched: list[int | None], visible_gpus: int) -> int:
    """Returns this rank's GPU. `launched` holds the launcher's local ranks of this engine's processes on the host.
    Using them keeps the engines of different sub-communicators off each other's GPUs."""
    gpus = [place % visible_gpus for place in launched if place is not None]
    is_spread = len(gpus) == len(launched) and len(set(gpus)) == min(len(gpus), visible_gpus)
    return gpus[host_rank] if is_spread else host_rank % visible_gpus


def share_of_cores(mine: list[int], everyones: list[list[int]], quota: float | None) -> int:
    """Returns a rank's thread count, given its CPU affinity, those of all ranks on its host, and their joint quota."""
    users = collections.Counter(core for cores in everyones for core in cores)
    share = sum(1 / users[core] for core in mine)
    if quota is not None:
        share = min(share, quota / len(everyones))
    return max(int(share + 1e-6), 1)


def usable_cores() -> int:
    """Returns the thread count of a process that shares its cores with no other."""
    mine = sorted(os.sched_getaffinity(0))
    return share_of_cores(mine, [mine], cpu_quota())


def cpu_quota() -> float | None:
    """Returns this process's cgroup CPU quota in cores, or None if it has none."""
    quotas = [line.split() for line in _cgroup_values("", "cpu.max")]
    periods = _cgroup_values("cpu", "cpu.cfs_period_us")
    quotas += [list(pair) for pair in zip(_cgroup_values("cpu", "cpu.cfs_quota_us"), periods, strict=False)]
    return min((int(time) / int(period) for time, period in quotas if time.isdigit()), default=None)


def allowed_cores() -> int:
    """Returns how many cores this job could use, regardless of how its ranks are bound."""
    listed = next(iter([*_cgroup_values("", "cpuset.cpus.effective"), *_cgroup_values("cpuset", "cpuset.cpus")]), "")
    spans = [[int(core) for core in span.split("-")] for span in listed.split(",") if span]
    return sum(span[-1] - span[0] + 1 for span in spans) or os.cpu_count() or 1


def free_host_memory() -> int:
    """Returns the available bytes, capped by any limit that Slurm or a container has set."""
    available = next(line for line in Path("/proc/meminfo").read_text().splitlines() if line.startswith("MemAvailable"))
    limits = [*_cgroup_values("", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes")]
    return min([int(available.split()[1]) << 10, *(int(limit) for limit in limits if limit.isdigit())])


def _cgroup_values(controller: str, file: str) -> Iterator[str]:
    """Yields the file's content for this process's cgroup and each ancestor. For cgroup v2, `controller` is empty."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                for directory in (Path(group), *Path(group).parents):
                    path = CGROUPS / controllers / directory.relative_to("/") / file
                    if os.path.isfile(path):
                        yield path.read_text().strip()
