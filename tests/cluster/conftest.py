"""A test marked `cluster(*options)` runs again inside cluster/local.sh with those options."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, run

from treedecode.comm.world import library_name


def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("cluster")
    if not marker or "TREEDECODE_LOCAL_CLUSTER" in os.environ:
        return None
    for program in ("ip", "tc", "unshare", *["slurmd", "slurmctld", "munged"] * ("--slurm" in marker.args)):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    if os.geteuid() or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("namespaces need root")
    if "Open MPI" in library_name():
        pytest.skip("these tests use the flags and variables of Hydra, the launcher of MPICH and Intel MPI")
    inner = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", pyfuncitem.nodeid
    assert "1 passed" in run([ROOT / "cluster" / "local.sh", *marker.args, "--", *inner], ROOT)
    return True
