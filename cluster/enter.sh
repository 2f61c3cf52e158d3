#!/bin/sh
# `enter.sh HOST COMMAND` runs a command on a host of the emulated cluster, as ssh would.
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
# If the hosts shared one /dev/shm, MPI would quietly bypass the links.
exec ip netns exec "$host" unshare --uts --ipc sh -c "hostname $host && mount -t tmpfs none /dev/shm && $*"
