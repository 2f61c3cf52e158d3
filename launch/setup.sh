#!/usr/bin/env bash
# Run once on a login node: `setup.sh bridges2|slurm [MODEL...]` installs what jobs need, and downloads the models.
# At other sites than Bridges-2, first load an MPI module, and set TREEDECODE_CUDA to cuda12 or cuda13 for GPU jobs.
set -euo pipefail
[[ ${1:-} != bridges2 ]] || source "$(dirname "$0")/bridges2.sh"
source "$(dirname "$0")/environment.sh"
[[ ${1:-} == bridges2 || ${1:-} == slurm ]] || fail "the first argument must be bridges2 or slurm, not '${1:-}'"

if [[ -n ${TREEDECODE_TORCH_INDEX:-} ]]; then
  activate
  pip install --quiet --disable-pip-version-check --index-url "$TREEDECODE_TORCH_INDEX" torch
fi
prepare transformers
for model in "${@:2}"; do
  hf download "$model" --exclude 'original/*' --exclude 'onnx/*'
done
echo "Ready. From $checkout, submit one of launch/*.sbatch; docs/slurm.md has examples."
