#!/usr/bin/env bash
# Runs at any Slurm site. Give sbatch the partition, the nodes, --gres=gpu:N and one task for each GPU.
# Submit from the checkout, or set TREEDECODE_HOME to it. docs/slurm.md explains the arguments.
# `treedecode plan --cluster PROFILE` prints a model's sbatch command, with its size and its --weights.
#SBATCH --job-name=treedecode
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
exec "${TREEDECODE_HOME:-.}/launch/job.sh" "$@"
