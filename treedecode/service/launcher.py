"""Starts ranks on this machine, with the launcher of the MPI library that they will load."""

import os
import shutil
import sys
from pathlib import Path

from ..errors import Unavailable

# Open MPI 4 and 5 would refuse root and more ranks than cores, and pin each rank to one core. Others ignore these.
OPEN_MPI_DEFAULTS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
# A client and its service take turns on the same cores, where idle OpenMP threads would spin for milliseconds.
SHARING_CORES = {"GOMP_SPINCOUNT": "10000"}


def mpirun(ranks: int, *python_arguments: str) -> list[str]:
    """The command that runs this interpreter on so many ranks."""
    # An MPI wheel hides the site's library from mpi4py, so its launcher comes first too.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    launcher = shutil.which("mpirun", path=path)
    if not launcher:
        raise Unavailable("mpirun was not found: load your site's MPI module, or `pip install mpich`")
    return [launcher, "-n", str(ranks), sys.executable, *python_arguments]


def environment() -> dict[str, str]:
    return OPEN_MPI_DEFAULTS | dict(os.environ)
