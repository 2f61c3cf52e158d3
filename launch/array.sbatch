#!/usr/bin/env bash
# Answers several files of questions about one stored document, each in a task of a Slurm array:
#   sbatch --array=0-3 launch/array.sbatch QUESTIONS --name NAME --state-dir DIR [FLAG...]
# Task N takes the Nth file of the folder QUESTIONS, and writes answers-FILE.jsonl in the working directory.
# Give sbatch the partition and the GPUs as for slurm.sbatch. docs/documents.md has an example.
#SBATCH --job-name=treedecode-array
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
source "${TREEDECODE_HOME:-.}/launch/environment.sh"
[[ -n ${SLURM_ARRAY_TASK_ID:-} ]] || fail "array.sbatch needs sbatch --array=0-N"
[[ -d ${1:-} ]] || fail "the first argument must be a folder with files of questions"
files=("$1"/*) flags=("${@:2}")
given --name >/dev/null && given --state-dir >/dev/null || fail "array.sbatch needs the document's --name and --state-dir"
questions=${files[SLURM_ARRAY_TASK_ID]:-}
[[ -f $questions ]] || fail "$1 has no file number $SLURM_ARRAY_TASK_ID, counted from 0"
((${SLURM_ARRAY_TASK_MAX:-0} + 1 >= ${#files[@]})) || echo "warning: this array stops short of the ${#files[@]} files in $1" >&2
exec "$checkout/launch/job.sh" generate --prompts "$questions" --output "answers-${questions##*/}.jsonl" "${flags[@]}"
