#!/usr/bin/env bash
# Runs on whole Bridges-2 nodes of eight H100s.
# Submit from the checkout, or set TREEDECODE_HOME to it. docs/slurm.md explains the arguments.
# `treedecode plan --cluster bridges2-h100` prints a model's sbatch command, with its size and its --weights.
#SBATCH --job-name=treedecode
#SBATCH --partition=GPU
#SBATCH --nodes=1
#SBATCH --gres=gpu:h100-80:8
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=12
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
exec "${TREEDECODE_HOME:-.}/launch/job.sh" --bridges2 "$@"
