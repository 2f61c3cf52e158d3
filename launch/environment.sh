# The other scripts source this file. `prepare [EXTRA...]` activates a virtual environment and installs this checkout in
# it, with an MPI if there is none and with CuPy if there is a GPU.
# The environment is .venv unless TREEDECODE_VENV names another, and PYTHON chooses its interpreter. On a machine that
# shows no GPU, such as a login node, TREEDECODE_CUDA names the CUDA extra.

checkout=$(cd -P "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${TREEDECODE_VENV:-$checkout/.venv}

fail() {
  echo "error: $*" >&2
  exit 1
}

# Succeeds if the user gave the flag $1 in the array `flags`, and prints its value.
given() {
  local i
  for i in "${!flags[@]}"; do
    case ${flags[i]} in
    "$1") printf %s "${flags[i + 1]:-}" && return ;;
    "$1"=*) printf %s "${flags[i]#*=}" && return ;;
    esac
  done
  return 1
}

# Adds a flag, with its value if it has one, unless the user gave that flag.
default() { given "$1" >/dev/null || flags+=("$@"); }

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

pip_install() { pip install --quiet --disable-pip-version-check "$@"; }

prepare() {
  local extras=("$@") cuda=${TREEDECODE_CUDA:-$(cuda_extra)} kernels=$checkout/treedecode/kernels sources
  command -v "${CC:-cc}" >/dev/null || fail "no C compiler was found: install gcc, or set CC"
  [[ -z $cuda ]] || extras+=("$cuda")
  activate

  # The package is built again only when its description or its C sources have changed.
  sources=$(echo "$checkout" | cat - "$checkout/pyproject.toml" "$kernels"/{*.h,cpu/*.[ch],../bench/kernels/*.c} | cksum)
  if [[ $sources != "$(head -n 1 "$venv/installed" 2>/dev/null)" ]] || ! compgen -G "$kernels/*.so" >/dev/null; then
    echo "Installing treedecode into $venv" >&2
    pip_install --editable "$checkout"
    echo "$sources" >"$venv/installed"
  fi
  if [[ -n ${extras[*]:-} ]] && ! grep -qxF "${extras[*]}" "$venv/installed"; then
    echo "Installing the extras: ${extras[*]}" >&2
    pip_install "treedecode[$(IFS=, && echo "${extras[*]}")]" # The name refers to the package that was installed above.
    echo "${extras[*]}" >>"$venv/installed"
  fi
  if ! command -v mpiexec >/dev/null || ! python -m mpi4py --mpi-library >/dev/null 2>&1; then
    echo "No MPI was found, so the mpich wheel is used. To use your site's MPI, load its module and delete $venv" >&2
    pip_install mpich
  fi
}
