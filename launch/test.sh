#!/usr/bin/env bash
# Installs what is needed and runs every test that this machine can run. Any arguments go to one pytest process.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare dev server
cd "$checkout"
# The tests run more ranks than there are cores, which idle threads must not hold on to.
export OMP_WAIT_POLICY=${OMP_WAIT_POLICY:-passive} OPENBLAS_NUM_THREADS=${OPENBLAS_NUM_THREADS:-1}
# Many tests wait for other processes, so it takes three workers to keep two cores busy.
# A GPU gets only one, because a test that kills a rank can fail all other clients of CUDA MPS.
(($#)) || [[ $(cuda_extra) ]] || set -- --numprocesses=3 --dist=worksteal
# tests/test_under_mpirun.py starts the tests that are marked `mpi`.
exec pytest -m "not mpi" "$@"
