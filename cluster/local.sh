#!/usr/bin/env bash
# Emulates hosts n1, n2, ... in namespaces of this machine for as long as a command runs. It needs root and iproute2.
#   local.sh [--hosts N] [--rate 1gbit] [--slurm] [-- COMMAND...]
# The command, by default a shell, can use `mpirun -hosts n1:2,n2:2` (Open MPI: -H) and, with --slurm, sbatch.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
source "$here/../launch/environment.sh"
arguments=("$@") hosts=2 rate='' slurm=''
while (($#)); do
  case $1 in
  --hosts) hosts=${2:-} && shift ;;
  --rate) rate=${2:-none} && shift ;;
  --slurm) slurm=yes ;;
  --) shift && break ;;
  *) fail "unknown option '$1': the options are --hosts, --rate and --slurm, and the command follows --" ;;
  esac
  shift || true
done
[[ $hosts =~ ^[1-9][0-9]?$ ]] || fail "--hosts must be a number from 1 to 99, not '$hosts'"
[[ $rate =~ ^([0-9]+[kmg]bit)?$ ]] || fail "--rate must be such as 100mbit or 1gbit, not '$rate'"
((EUID == 0)) || fail "namespaces need root"
for program in ip tc unshare ${slurm:+slurmctld slurmd sbatch munged}; do
  command -v "$program" >/dev/null || fail "$program is missing. Debian: apt install iproute2 slurmctld slurmd slurm-client munge"
done

# Everything below runs in new namespaces, so the kernel removes every link, mount and process when the command ends.
(($$ == 1)) && [[ -n ${TREEDECODE_LOCAL_CLUSTER:-} ]] ||
  TREEDECODE_LOCAL_CLUSTER=yes exec unshare --net --mount --pid --fork --mount-proc --kill-child "$0" "${arguments[@]}"
mount -t tmpfs none /run
ip link set lo up
ip link add switch up type bridge
ip address add 10.77.0.254/24 dev switch
printf '127.0.0.1 localhost\n10.77.0.254 %s\n' "$(hostname)" >/run/hosts
for ((i = 1; i <= hosts; i++)); do
  ip netns add "n$i"
  ip link add "to-n$i" up master switch type veth peer name eth0 netns "n$i"
  ip -n "n$i" -batch - <<<"address add 10.77.0.$i/24 dev eth0"$'\nlink set eth0 up\nlink set lo up'
  [[ -z $rate ]] || tc -n "n$i" qdisc add dev eth0 root tbf rate "$rate" burst 4kb latency 200ms
  echo "10.77.0.$i n$i" >>/run/hosts
done
mount --bind /run/hosts /etc/hosts

# shellcheck disable=SC1091
[[ -z $slurm ]] || source "$here/slurm.sh"
if [[ -z $slurm ]]; then
  export HYDRA_LAUNCHER=ssh HYDRA_LAUNCHER_EXEC=$here/enter.sh
  export OMPI_MCA_plm_rsh_agent=$here/enter.sh PRTE_MCA_plm_ssh_agent=$here/enter.sh
  export OMPI_MCA_plm_rsh_no_tree_spawn=1 PRTE_MCA_plm_ssh_no_tree_spawn=1 OMPI_MCA_mpi_yield_when_idle=1
fi
(($#)) || set -- bash
"$@"
