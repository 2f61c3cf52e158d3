"""What processes on this machine use, from /proc."""

import ctypes
import gc
import os
import re
from collections.abc import Callable
from pathlib import Path

from ..api.store import Store


def _statuses(store: Store) -> list[list[str]]:
    texts = (Path(f"/proc/{rank['pid']}/stat").read_text() for rank in store.stats()["ranks"])
    return [text.rpartition(")")[2].split() for text in texts]


def resident_bytes(store: Store) -> int:
    return sum(int(status[21]) for status in _statuses(store)) * os.sysconf("SC_PAGE_SIZE")


def cpu_seconds(store: Store) -> list[float]:
    return [(int(status[11]) + int(status[12])) / os.sysconf("SC_CLK_TCK") for status in _statuses(store)]


def watch_peak_memory() -> Callable[[], int]:
    """Returns a function that tells how far this process's resident memory has at most been above what it is now."""

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    return lambda: peak() - before


def network_bytes() -> int:
    """Sent through this host's interfaces other than loopback. RDMA passes them by."""
    lines = (line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return sum(int(fields[9]) for fields in lines if fields[0] != "lo")
