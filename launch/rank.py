"""Runs Python, with the arguments given, as one rank of a job: on its share of the cores, whichever the launcher."""

import os
import sys
from pathlib import Path

LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"), ("MPI_LOCALRANKID", "MPI_LOCALNRANKS")


def place(core: int) -> list[int]:
    """Sorts the threads of one core, and the cores of one socket, side by side."""
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    return [int((topology / name).read_text()) for name in ("physical_package_id", "core_id") if topology.exists()]


for names in LOCAL_RANKS:
    if names[0] in os.environ:
        rank, size = (int(os.environ[name]) for name in names)
        cores = sorted(sorted(os.sched_getaffinity(0)), key=place)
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
