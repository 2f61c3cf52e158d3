#!/usr/bin/env bash
# `setup.sh [bridges2|slurm] [MODEL...]` installs treedecode with the extra `server`, and downloads the models.
# On a cluster, run it once on a login node. At sites other than Bridges-2, first load an MPI module, and set
# TREEDECODE_CUDA to cuda12 or cuda13 if the jobs will have GPUs.
set -euo pipefail
[[ ${1:-} != bridges2 ]] || source "$(dirname "$0")/bridges2.sh"
extras=(server)
if [[ ${1:-} == bridges2 || ${1:-} == slurm ]]; then
  extras+=(bench) # measure.sbatch draws figures.
  shift
fi
source "$(dirname "$0")/environment.sh"

if [[ -n ${TREEDECODE_TORCH_INDEX:-} ]]; then
  activate
  pip_install --index-url "$TREEDECODE_TORCH_INDEX" torch
fi
prepare "${extras[@]}"
for model; do
  hf download "$model" --exclude 'original/*' --exclude 'onnx/*'
done
echo "Ready. Run 'source $venv/bin/activate' to use treedecode here, or see docs/slurm.md to submit a job."
