#!/usr/bin/env bash
# Installs what is needed and runs every test that this machine can run. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare dev transformers
cd "$checkout"
# tests/test_under_mpirun.py starts those marked `mpi`.
exec pytest -m "not mpi" "$@"
