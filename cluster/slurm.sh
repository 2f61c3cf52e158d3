# local.sh sources this file to start Slurm, with a slurmd on each host. The partitions and GPU types are those of
# Bridges-2, so that every script in launch/ can be submitted, but the GPUs are dummy files.
mkdir -p /run/slurm/state /run/munge
export SLURM_CONF=/run/slurm/slurm.conf
for ((i = 0; i < 16; i++)); do mknod "/run/slurm/gpu$i" c 1 3; done
echo CgroupPlugin=cgroup/v1 >/run/slurm/cgroup.conf
cat >/run/slurm/gres.conf <<END
Name=gpu Type=h100-80 File=/run/slurm/gpu[0-7]
Name=gpu Type=v100-32 File=/run/slurm/gpu[8-15]
END
cat >"$SLURM_CONF" <<END
ClusterName=local
SlurmctldHost=$(hostname -s)(10.77.0.254)
AuthInfo=cred_expire=5 # A requeued job waits this many seconds.
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool-%n
SlurmdPidFile=/run/slurm/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=5
GresTypes=gpu
NodeName=n[1-$hosts] CPUs=128 Gres=gpu:h100-80:8,gpu:v100-32:8
PartitionName=RM Nodes=ALL Default=YES
PartitionName=GPU Nodes=ALL
PartitionName=GPU-shared Nodes=ALL MaxNodes=1
END
mungekey --create --keyfile /run/munge/key
munged --force --key-file /run/munge/key --seed-file /run/munge/seed --log-file /run/munge/log
slurmctld -D >/run/slurm/controller.log 2>&1 &
for ((i = 1; i <= hosts; i++)); do # slurmd insists on a cgroup directory, and must not get this machine's own.
  "$here/enter.sh" "n$i" 'mount -t tmpfs none /sys/fs/cgroup && exec slurmd -D' >"/run/slurm/n$i.log" 2>&1 &
done
for ((deadline = SECONDS + 30; ; )); do
  [[ $(sinfo --noheader --partition RM --states idle --responding --format %D 2>/dev/null) != "$hosts" ]] || break
  ((SECONDS < deadline)) || fail "Slurm did not come up. Its logs end: $(tail -n 5 /run/slurm/*.log)"
  sleep 0.2
done
