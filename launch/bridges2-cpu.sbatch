#!/usr/bin/env bash
# Runs on whole Bridges-2 CPU nodes, with a rank on each socket.
# Submit from the checkout, or set TREEDECODE_HOME to it. docs/slurm.md explains the arguments.
# `treedecode plan --cluster bridges2-cpu` prints a model's sbatch command, with its size and its --weights.
#SBATCH --job-name=treedecode
#SBATCH --partition=RM
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=64
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
exec "${TREEDECODE_HOME:-.}/launch/job.sh" --bridges2 "$@"
