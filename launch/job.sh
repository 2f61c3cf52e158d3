#!/usr/bin/env bash
# Every sbatch script in this folder runs `job.sh [--bridges2] COMMAND [ARGUMENT...]`, which starts a rank for each
# Slurm task. When SIGUSR1 warns of the time limit, `serve` and `generate` save their work and requeue the job.
set -euo pipefail
if [[ ${1:-} == --bridges2 ]]; then
  source "$(dirname "$0")/bridges2.sh"
  shift
fi
source "$(dirname "$0")/environment.sh"
[[ -n ${SLURM_JOB_ID:-} ]] || fail "this runs inside a Slurm job: use sbatch with one of launch/*.sbatch"
[[ -x $venv/bin/treedecode ]] || fail "$venv is not set up: run launch/setup.sh first"
export PATH=$venv/bin:$PATH

command=${1:-} flags=("${@:2}")
state=${TREEDECODE_STATE:-$PWD/treedecode-$SLURM_JOB_ID} # A requeued job keeps its number.
ranks=${SLURM_NTASKS:-$((SLURM_JOB_NUM_NODES * ${SLURM_NTASKS_PER_NODE:-1}))}
export SLURM_GPU_BIND=none # A GPU that is hidden from a rank cannot be its peer.

# MPI starts one daemon on each node through srun, and that daemon must get all of the job's cores there. Since 23.11
# Slurm arranges this through HYDRA_LAUNCHER_EXTRA_ARGS and similar variables, so those must stay as they are.
unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_TRES_PER_TASK
# rank.py divides those cores among the ranks, so neither Slurm nor MPI should bind them first.
export SLURM_CPU_BIND=none I_MPI_PIN=${I_MPI_PIN:-off}
export OMPI_MCA_hwloc_base_binding_policy=none PRTE_MCA_hwloc_default_binding_policy=none

# Starts $1 ranks, and passes the other arguments to Python. Intel's mpirun is a shell script that SIGUSR1 would kill,
# whereas every MPI's mpiexec passes that signal on to the ranks.
start() {
  # shellcheck disable=SC2086
  mpiexec ${TREEDECODE_MPIRUN_FLAGS:-} -n "$1" "$venv/bin/python" "$checkout/launch/rank.py" "${@:2}" &
  job=$!
}

# Waits for the ranks, and leaves their exit status in `status`. On SIGUSR1 it runs its arguments as a command.
supervise() {
  warned=
  trap 'warned=yes' USR1
  wait "$job" && status=0 || status=$?
  [[ -n $warned ]] || return 0
  trap '' USR1
  echo "The time limit is near: saving the work so far" >&2
  "$@" || fail "no checkpoint could be taken, so the job is not requeued"
  wait "$job" && status=0 || status=$?
}

requeue() {
  echo "Requeuing; the next run goes on from $(given --state-dir)" >&2
  scontrol requeue "$SLURM_JOB_ID"
  status=0
}

case $command in
serve)
  # With this, a model server prints the ssh command that leads to it.
  export TREEDECODE_LOGIN_HOST=${TREEDECODE_LOGIN_HOST:-${SLURM_SUBMIT_HOST:-LOGIN-NODE}}
  default --state-dir "$state"
  default --restore
  default --endpoint-file "${TREEDECODE_ENDPOINT:-treedecode-endpoint.json}"
  start "$ranks" -m treedecode.serve "${flags[@]}"
  supervise treedecode stop --endpoint-file "$(given --endpoint-file)"
  [[ -z $warned ]] || requeue
  ;;
generate)
  default --state-dir "$state"
  default --name document
  start "$ranks" -m treedecode generate "${flags[@]}"
  supervise kill -USR1 "$job"
  [[ -z $warned || $status != 75 ]] || requeue # With status 75, generate says that it can resume.
  ;;
score | doctor)
  trap '' USR1 # These cannot resume, so they use all of their time.
  start "$ranks" -m treedecode "$command" "${flags[@]}"
  wait "$job" && status=0 || status=$?
  ;;
python)
  ((${#flags[@]})) || fail "python needs a script, and then that script's arguments"
  export TREEDECODE_STATE=$state
  trap '' USR1
  start "$ranks" -m mpi4py "${flags[@]}" # With mpi4py, an exception on one rank ends them all.
  wait "$job" && status=0 || status=$?
  ;;
bench)
  ((ranks > 1)) || fail "the scaling benchmark needs at least two tasks"
  ! given --output >/dev/null || fail "bench writes a file for each rank count: set TREEDECODE_STATE in place of --output"
  mkdir -p "$state"
  for ((count = 2; count < 2 * ranks; count *= 2)); do
    count=$((count < ranks ? count : ranks))
    start "$count" -m treedecode bench combine --output "$state/combine-$count.tsv" "${@:2}"
    wait "$job"
  done
  status=0
  ;;
measure)
  ! given --launcher >/dev/null || fail "measure starts the ranks itself: set TREEDECODE_MPIRUN_FLAGS in place of --launcher"
  trap '' USR1
  default --out "$state"
  # shellcheck disable=SC2086
  launcher=$(python -c 'import shlex, sys; print(shlex.join(sys.argv[1:]))' \
    mpiexec ${TREEDECODE_MPIRUN_FLAGS:-} -n "$ranks" "$venv/bin/python" "$checkout/launch/rank.py")
  treedecode bench cluster --launcher "$launcher" "${flags[@]}" && status=0 || status=$?
  ;;
*) fail "the first argument must be serve, generate, score, doctor, python, bench or measure, not '$command'" ;;
esac
exit "$status"
