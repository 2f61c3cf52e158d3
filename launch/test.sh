#!/usr/bin/env bash
# Installs what is needed and runs every test that this machine can run. Any arguments go to one pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare dev server
cd "$checkout"
# The tests run more ranks than there are cores, which idle threads must not hold on to.
export OMP_WAIT_POLICY=${OMP_WAIT_POLICY:-passive} OPENBLAS_NUM_THREADS=${OPENBLAS_NUM_THREADS:-1}
# tests/test_under_mpirun.py starts the tests that are marked `mpi`.
(($# == 0)) || exec pytest -m "not mpi" "$@"

# A test of one process leaves a core idle, so the whole suite runs in two halves. A pipeline lets Ctrl-C end both.
half=(tests/models tests/serving tests/store tests/test_benchmarks.py)
log=$(mktemp)
trap 'cat "$log"; rm "$log"' EXIT
pytest -m "not mpi" "${half[@]/#/--ignore=}" >"$log" 2>&1 | pytest -m "not mpi" "${half[@]}"
