"""Starts ranks on this machine, with the launcher of the MPI library that they will load."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from ..comm.world import interactive_step_variables
from ..errors import Unavailable

LAUNCHER_DEFAULTS = {
    # Inside a Slurm step, an mpirun that calls srun would otherwise wait for that step's cores for ever.
    "SLURM_OVERLAP": "1",
    # Open MPI 4 and 5 would refuse root and more ranks than cores, and would pin each rank to one core.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
# A client and its service share the same cores, so idle OpenMP threads must not spin there for milliseconds.
SHARED_CORES_ENV = {"GOMP_SPINCOUNT": "10000"}
END_SECONDS = 10


def mpirun(ranks: int, *python_arguments: str) -> list[str]:
    """Returns the command that runs this interpreter on this many ranks."""
    # An MPI wheel hides the site's library from mpi4py, so the wheel's launcher must be found first too.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    launcher = shutil.which("mpiexec", path=path)  # Intel's mpirun is a script that does not pass signals on.
    if not launcher:
        raise Unavailable("mpiexec was not found: load your site's MPI module, or `pip install mpich`")
    return [launcher, "-n", str(ranks), sys.executable, *python_arguments]


def environment() -> dict[str, str]:
    """Returns the environment in which to run the command from `mpirun`."""
    stale = interactive_step_variables()
    return LAUNCHER_DEFAULTS | {name: value for name, value in os.environ.items() if name not in stale}


def end(process: subprocess.Popen[bytes]) -> None:
    """Ends an `mpirun`. If its output is piped, this drops what it prints about the ranks that it kills."""
    process.terminate()
    try:
        process.communicate(timeout=END_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
