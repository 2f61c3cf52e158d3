# setup.sh and job.sh source this file at PSC Bridges-2. CuPy's wheel brings its own CUDA, so no module is needed for that.

# shellcheck disable=SC1091
type module >/dev/null 2>&1 || source /etc/profile.d/modules.sh
# shellcheck disable=SC2086
module load ${TREEDECODE_MODULES:-anaconda3 openmpi}

# A home directory holds only 25 GB.
export TREEDECODE_VENV=${TREEDECODE_VENV:-${PROJECT:?is not set: submit with --export=ALL}/treedecode-venv}
export HF_HOME=${HF_HOME:-$PROJECT/huggingface} PIP_NO_CACHE_DIR=1
# Login nodes show no GPU, and CUDA 12 serves both the V100s and the H100s.
export TREEDECODE_CUDA=${TREEDECODE_CUDA-cuda12} TREEDECODE_TORCH_INDEX=${TREEDECODE_TORCH_INDEX-https://download.pytorch.org/whl/cu126}
# Users log in under this name, which leads to any of the login nodes.
export TREEDECODE_LOGIN_HOST=${TREEDECODE_LOGIN_HOST:-bridges2.psc.edu}
