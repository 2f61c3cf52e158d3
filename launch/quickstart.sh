#!/usr/bin/env bash
# Installs what is needed and runs the demo, on the GPU if there is one. Arguments go to `treedecode demo`.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare
exec treedecode demo "$@"
