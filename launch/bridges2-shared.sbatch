#!/usr/bin/env bash
# Runs on up to four GPUs of a shared Bridges-2 node. Change --gres and --ntasks-per-node together.
# Submit from the checkout, or set TREEDECODE_HOME to it. docs/slurm.md explains the arguments.
# `treedecode plan --cluster bridges2-shared` prints a model's sbatch command, with its size and its --weights.
#SBATCH --job-name=treedecode
#SBATCH --partition=GPU-shared
#SBATCH --nodes=1
#SBATCH --gres=gpu:h100-80:2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=5
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
exec "${TREEDECODE_HOME:-.}/launch/job.sh" --bridges2 "$@"
