"""Tells where a store's ranks run, and reads from /proc what processes use."""

import ctypes
import gc
import os
import re
from collections.abc import Callable
from pathlib import Path

from ... import Store


def describe_ranks(store: Store) -> str:
    stats = store.stats()
    first = stats["ranks"][0]
    gpus = len({(rank["host"], rank["device"]) for rank in stats["ranks"]})
    hardware = f"each {first['description']}" if first["device"] == "cpu" else f"{gpus} x {first['description']}"
    return f"{len(stats['ranks'])} rank(s) on {stats['nodes']} node(s), {hardware}"


def _statuses(store: Store) -> list[list[str]]:
    texts = (Path(f"/proc/{rank['pid']}/stat").read_text() for rank in store.stats()["ranks"])
    return [text.rpartition(")")[2].split() for text in texts]


def resident_bytes(store: Store) -> int:
    return sum(int(status[21]) for status in _statuses(store)) * os.sysconf("SC_PAGE_SIZE")


def cpu_seconds(store: Store) -> list[float]:
    return [(int(status[11]) + int(status[12])) / os.sysconf("SC_CLK_TCK") for status in _statuses(store)]


def watch_peak_memory() -> Callable[[], int]:
    """Returns a function that tells how far this process's peak resident memory has risen since this call."""

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise freed memory would be reused without being counted.
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = peak()
    return lambda: peak() - before


def network_bytes() -> int:
    """Returns the bytes that this host has sent, except over loopback. RDMA traffic is not counted."""
    lines = (line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return sum(int(fields[9]) for fields in lines if fields[0] != "lo")
