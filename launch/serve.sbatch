#!/usr/bin/env bash
# Serves --model at any Slurm site. The job's log gives the URL, and the ssh command that leads to it.
# Give sbatch the partition, the nodes, --gres=gpu:N and one task for each GPU. Arguments are the service's flags.
# Submit from the checkout, or set TREEDECODE_HOME to it. docs/slurm.md has an example.
#SBATCH --job-name=treedecode-serve
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
source "${TREEDECODE_HOME:-.}/launch/environment.sh"
flags=("$@")
given --model >/dev/null || fail "serve.sbatch needs --model, with a folder or a name on the Hugging Face hub"
exec "$checkout/launch/job.sh" serve "$@"
