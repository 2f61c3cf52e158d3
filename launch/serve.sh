#!/usr/bin/env bash
# Installs what is needed and serves SmolLM2, on the GPU if there is one. Arguments go to `treedecode serve`.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare server
flags=("$@")
default --model HuggingFaceTB/SmolLM2-135M-Instruct
exec treedecode serve "${flags[@]}"
