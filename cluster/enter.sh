#!/bin/sh
# Stands in for ssh in the local cluster: `enter.sh HOST COMMAND`.
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
# With one /dev/shm for all, MPI would quietly bypass the links.
exec ip netns exec "$host" unshare --uts --ipc sh -c "hostname $host && mount -t tmpfs none /dev/shm && $*"
