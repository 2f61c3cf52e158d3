"""Runs Python with the given arguments as one rank of a job, bound to its share of the node's cores."""

import os
import sys
from pathlib import Path

LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"), ("MPI_LOCALRANKID", "MPI_LOCALNRANKS")


def position(core: int) -> list[int]:
    """Sorting by this keeps the threads of one core together, and the cores of one socket too."""
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    return [int((topology / name).read_text()) for name in ("physical_package_id", "core_id") if topology.exists()]


# If the launcher was told to bind the ranks, dividing their cores a second time would leave most of them idle.
is_bound = os.sched_getaffinity(0) != os.sched_getaffinity(os.getppid())
for names in LOCAL_RANKS:
    if names[0] in os.environ and not is_bound:
        rank, size = (int(os.environ[name]) for name in names)
        cores = sorted(sorted(os.sched_getaffinity(0)), key=position)
        if size <= len(cores):
            os.sched_setaffinity(0, cores[rank * len(cores) // size : (rank + 1) * len(cores) // size])

# Ranks that all compile into one shared file system wait for each other. PSC calls the node's own disk $LOCAL.
disk = os.environ.get("LOCAL") or os.environ.get("SLURM_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
private = Path(disk, f"treedecode-{os.getuid()}-{os.environ.get('SLURM_JOB_ID', '')}")
private.mkdir(mode=0o700, parents=True, exist_ok=True)
if private.stat().st_uid != os.getuid():
    sys.exit(f"error: {private} belongs to another user: set TMPDIR to a directory of your own")
os.environ.setdefault("TREEDECODE_KERNEL_CACHE", str(private / "kernels"))
os.environ.setdefault("CUPY_CACHE_DIR", str(private / "cupy"))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
