# Sourced by the other scripts. `prepare [EXTRA...]` activates a virtual environment that has this checkout, an MPI
# and, where there is a GPU, CuPy. TREEDECODE_VENV moves it from .venv; PYTHON names the interpreter;
# TREEDECODE_CUDA names the CUDA extra on a machine that shows no GPU.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${TREEDECODE_VENV:-$checkout/.venv}

fail() {
  echo "error: $*" >&2
  exit 1
}

# CUDA 13 needs driver 580 and has dropped the V100.
cuda_extra() {
  local gpu
  gpu=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | head -n 1) || return 0
  [[ $gpu =~ ^([0-9]+)\..*,\ *([0-9]+)\.([0-9]) ]] || return 0
  if ((BASH_REMATCH[1] >= 580 && ${BASH_REMATCH[2]}${BASH_REMATCH[3]} >= 75)); then echo cuda13; else echo cuda12; fi
}

activate() {
  local python=${PYTHON:-python3}
  if [[ ! -x $venv/bin/pip ]]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || fail "Python 3.10 or later is needed: set PYTHON"
    "$python" -m venv "$venv"
  fi
  # shellcheck disable=SC1091
  source "$venv/bin/activate"
}

prepare() {
  local extras=("$@") cuda=${TREEDECODE_CUDA:-$(cuda_extra)} wanted
  command -v "${CC:-cc}" >/dev/null || fail "no C compiler was found: install gcc, or set CC"
  [[ -z $cuda ]] || extras+=("$cuda")
  activate

  # Install again only when the extras, the package's description or its C sources have changed.
  local kernels=$checkout/treedecode/kernels
  wanted=$(echo "$checkout" "${extras[@]}" | cat - "$checkout/pyproject.toml" "$kernels"/{*.h,cpu/*.[ch],../bench/*.c} | cksum)
  if [[ $wanted != "$(cat "$venv/installed" 2>/dev/null)" ]] || ! compgen -G "$kernels/*.so" >/dev/null; then
    echo "Installing treedecode into $venv (extras: ${extras[*]:-none})" >&2
    pip install --quiet --disable-pip-version-check --editable "$checkout${extras[*]:+[$(IFS=,; echo "${extras[*]}")]}"
    echo "$wanted" >"$venv/installed"
  fi
  if ! command -v mpirun >/dev/null || ! python -m mpi4py --mpi-library >/dev/null 2>&1; then
    echo "No MPI was found, so the mpich wheel is used. For your site's, load its module and delete $venv" >&2
    pip install --quiet --disable-pip-version-check mpich
  fi
}
