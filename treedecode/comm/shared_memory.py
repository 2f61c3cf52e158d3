"""Memory that the ranks of a node share."""

import contextlib
import mmap
import os
import secrets

import numpy as np

from ..errors import Unavailable
from .topology import Topology

COUNTER_BYTES = 64  # This is the size of a `Counter` in node.c.


def share(topology: Topology, size: int) -> np.ndarray:
    """Maps `size` zeroed bytes. Unlike an MPI window, they need no collective call to free, and leave no file."""
    if topology.size == 1:
        return np.frombuffer(mmap.mmap(-1, size), np.uint8)
    path = topology.gather(f"/dev/shm/treedecode-{secrets.token_hex(8)}", topology.node)[0]

    def map_file() -> mmap.mmap:
        try:
            with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file:
                if topology.node.rank == 0:
                    os.posix_fallocate(file.fileno(), 0, size)  # Running out of space later would be a bus error.
                file.truncate(size)
                return mmap.mmap(file.fileno(), size)
        except OSError as error:
            raise Unavailable(f"cannot take {size >> 20} MiB of /dev/shm ({error.strerror}): enlarge it") from error

    try:
        return np.frombuffer(topology.together(map_file), np.uint8)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
