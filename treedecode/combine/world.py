"""Starts MPI, and refuses a launcher that does not belong to the MPI library."""

import os
import sys
from typing import Any

from ..errors import Unavailable

LAUNCHER_SIZES = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpirun",
    "PMI_SIZE": "MPICH's mpirun or srun --mpi=pmi2",
    "SLURM_STEP_NUM_TASKS": "srun",
}


def load_mpi() -> Any:
    """mpi4py's MPI module, without starting MPI."""
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Unavailable(
            f"no MPI library could be loaded: load your site's MPI module, or `pip install mpich` ({error})"
        ) from error
    return MPI


def launched_ranks() -> int:
    """How many ranks a launcher has started along with this process. Loads no MPI."""
    sizes = (os.environ.get(variable, "") for variable in LAUNCHER_SIZES)
    return next((int(size) for size in sizes if size.isdigit()), 1)


def world() -> Any:
    mpi = load_mpi()
    if not mpi.Is_initialized():
        # MPICH would abort inside MPI_Init under this launcher, with no word of why.
        if "OMPI_COMM_WORLD_SIZE" in os.environ and "MPICH" in mpi.get_vendor()[0]:
            raise _mismatch(mpi, "OMPI_COMM_WORLD_SIZE")
        mpi.Init_thread()
    for variable in LAUNCHER_SIZES:
        launched = os.environ.get(variable, "")
        if mpi.COMM_WORLD.size == 1 and launched.isdigit() and int(launched) > 1:
            raise _mismatch(mpi, variable)
    return mpi.COMM_WORLD


def library_name() -> str:
    name, version = load_mpi().get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def _mismatch(mpi: Any, variable: str) -> Unavailable:
    return Unavailable(
        f"the launcher does not match the MPI library: {LAUNCHER_SIZES[variable]} started "
        f"{os.environ[variable]} ranks ({variable}), but under {library_name()} each would be alone in a world of 1. "
        "Use that library's own mpirun, give srun the right --mpi=, or uninstall the mpich wheel if it hides "
        "your site's MPI"
    )


def is_first_rank() -> bool:
    """For messages that every rank has and one should print. Also true where MPI has not started."""
    mpi = sys.modules.get("mpi4py.MPI")
    return not mpi or not mpi.Is_initialized() or mpi.COMM_WORLD.rank == 0
