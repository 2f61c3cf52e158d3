#!/usr/bin/env bash
# Measures a cluster at any Slurm site, and writes report.md with its figures into the state directory.
# Give sbatch the partition, the nodes, --gres=gpu:N and one task for each GPU. Arguments are flags of `bench cluster`.
# Submit from the checkout, or set TREEDECODE_HOME to it. docs/slurm.md has an example.
#SBATCH --job-name=treedecode-measure
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=01:00:00
#SBATCH --no-requeue
exec "${TREEDECODE_HOME:-.}/launch/job.sh" measure "$@"
