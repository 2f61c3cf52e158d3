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
    """Imports mpi4py's MPI module without initializing MPI."""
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


def interactive_step_variables() -> list[str]:
    """Returns the variables that make a command typed in `srun -n 4 --pty bash` look like one of four ranks.

    An interactive shell gives each command a process group of its own, whereas a real task stays in Slurm's.
    """
    get = os.environ.get
    is_typed = get("SLURM_PTY_PORT") and get("SLURM_PROCID") == "0" and get("SLURM_TASK_PID") != str(os.getpgrp())
    if not is_typed or get("OMPI_COMM_WORLD_SIZE") or get("MPI_LOCALNRANKS"):  # An mpirun has set its own since.
        return []
    return [name for name in os.environ if name.startswith(("SLURM_STEP", "PMI_", "PMIX_"))]


def _launcher_variable() -> str | None:
    """Returns the variable that holds the innermost launcher's rank count, since mpirun may run in a Slurm step."""
    stale = interactive_step_variables()
    return next((name for name in LAUNCHER_SIZES if os.environ.get(name, "").isdigit() and name not in stale), None)


def launched_ranks() -> int:
    """Returns the number of ranks that the launcher started, without loading MPI."""
    return int(os.environ[variable]) if (variable := _launcher_variable()) else 1


def host_rank() -> int | None:
    """Returns this process's local rank on its host, if the launcher provides it."""
    values = (os.environ.get(name, "") for name in ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"))
    return next((int(value) for value in values if value.isdigit()), None)


def world() -> Any:
    mpi = load_mpi()
    if not mpi.Is_initialized():
        # MPICH would abort inside MPI_Init under this launcher, with no word of why.
        if "OMPI_COMM_WORLD_SIZE" in os.environ and "MPICH" in mpi.get_vendor()[0]:
            raise _launcher_mismatch("OMPI_COMM_WORLD_SIZE")
        for name in interactive_step_variables():  # MPI would wait for the step's other tasks.
            del os.environ[name]
        mpi.Init_thread()
    if (variable := _launcher_variable()) and mpi.COMM_WORLD.size == 1 < launched_ranks():
        raise _launcher_mismatch(variable)
    return mpi.COMM_WORLD


def library_name() -> str:
    name, version = load_mpi().get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def _launcher_mismatch(variable: str) -> Unavailable:
    return Unavailable(
        f"the launcher does not match the MPI library: {LAUNCHER_SIZES[variable]} started "
        f"{os.environ[variable]} ranks ({variable}), but under {library_name()} each would be alone in a world of 1. "
        "Use that library's own mpirun, give srun the right --mpi=, or uninstall the mpich wheel if it hides "
        "your site's MPI"
    )


def is_first_rank() -> bool:
    """Returns whether this process should print a message that all ranks have. That is rank 0, or any without MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    return not mpi or not mpi.Is_initialized() or mpi.COMM_WORLD.rank == 0
