#!/usr/bin/env bash
# What every sbatch script here runs: `job.sh [--bridges2] serve|generate|bench [FLAG...]`, with a rank for each task.
# On SIGUSR1, which comes before the time limit, it takes a checkpoint and requeues; the next run restores that.
set -euo pipefail
if [[ ${1:-} == --bridges2 ]]; then
  source "$(dirname "$0")/bridges2.sh"
  shift
fi
source "$(dirname "$0")/environment.sh"
[[ -n ${SLURM_JOB_ID:-} ]] || fail "this runs inside a Slurm job: use sbatch with one of launch/*.sbatch"
[[ -x $venv/bin/treedecode ]] || fail "$venv is not set up: run launch/setup.sh first"
export PATH=$venv/bin:$PATH

state=${TREEDECODE_STATE:-$PWD/treedecode-$SLURM_JOB_ID} # a requeued job keeps its number
ranks=${SLURM_NTASKS:-$((SLURM_JOB_NUM_NODES * ${SLURM_NTASKS_PER_NODE:-1}))}
export SLURM_GPU_BIND=none # a GPU that is hidden from a rank cannot be its peer
export OMPI_MCA_hwloc_base_binding_policy=none PRTE_MCA_hwloc_default_binding_policy=none # rank.py binds
export HYDRA_LAUNCHER_EXTRA_ARGS=--cpu-bind=none

start() { # RANKS, then Python's arguments
  # shellcheck disable=SC2086
  mpirun ${TREEDECODE_MPIRUN_FLAGS:-} -n "$1" "$venv/bin/python" "$checkout/launch/rank.py" "${@:2}" &
  job=$!
}

# Waits for the job, and leaves its exit status in `status`. SIGUSR1 runs the arguments as a command.
supervise() {
  warned=
  trap 'warned=yes' USR1
  wait "$job" && status=0 || status=$?
  [[ -n $warned ]] || return 0
  trap '' USR1
  echo "The time limit is near: taking a checkpoint" >&2
  "$@" || fail "no checkpoint could be taken, so the job is not requeued"
  wait "$job" && status=0 || status=$?
}

requeue() {
  echo "Requeuing; the next run restores from $state" >&2
  scontrol requeue "$SLURM_JOB_ID"
  status=0
}

case ${1:-} in
serve)
  [[ " $* " != *" --endpoint-file"* && " $* " != *" --state-dir"* ]] ||
    fail "in a job, set TREEDECODE_ENDPOINT and TREEDECODE_STATE in place of --endpoint-file and --state-dir"
  start "$ranks" -m treedecode.serve --state-dir "$state" --restore "${@:2}"
  supervise treedecode stop
  [[ -z $warned ]] || requeue
  ;;
generate)
  [[ " $* " != *" --state-dir"* ]] || fail "in a job, set TREEDECODE_STATE in place of --state-dir"
  start "$ranks" -m treedecode generate --state-dir "$state" --name document "${@:2}"
  supervise kill -USR1 "$job"
  [[ -z $warned || $status != 75 ]] || requeue
  ;;
bench)
  ((ranks > 1)) || fail "the scaling benchmark needs at least two tasks"
  mkdir -p "$state"
  for ((count = 2; count < 2 * ranks; count *= 2)); do
    count=$((count < ranks ? count : ranks))
    start "$count" -m treedecode bench combine --output "$state/combine-$count.tsv" "${@:2}"
    wait "$job"
  done
  status=0
  ;;
*) fail "the first argument must be serve, generate or bench, not '${1:-}'" ;;
esac
exit "$status"
