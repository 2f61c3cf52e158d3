"""How long this process spins in a wait for another rank, before it sleeps."""

import ctypes
import functools
import os

from ..kernels.cpu import library


@functools.cache
def spin_seconds() -> ctypes.c_double:
    """The waits in node.c read the same variable."""
    return ctypes.c_double.in_dll(library(), "td_spin_seconds")


def stop_spinning_if_crowded(cores_by_rank: list[list[int]]) -> None:
    """Takes the CPU affinities of this host's ranks. Where they share cores, a spinning rank holds up the awaited one.

    Yielding does not help, because a launcher may give each rank a session, and Linux schedules sessions apart.
    """
    is_crowded = len(set().union(*cores_by_rank)) < len(cores_by_rank)
    if is_crowded or os.environ.get("OMP_WAIT_POLICY", "").lower() == "passive":
        spin_seconds().value = 0
