"""What /proc says of the processes that a test has started."""

import os
from pathlib import Path

RANK_VARIABLES = b"PMI_RANK=", b"OMPI_COMM_WORLD_RANK="


def _status(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def _children(pid):
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and _status(name)[1:2] == [str(pid)]]


def descendants(pid):
    return [found for child in _children(pid) for found in (child, *descendants(child))]


def rank_pids(launcher_pid):
    """By rank."""
    pids = {}
    for pid in descendants(launcher_pid):  # a rank comes before its own children, which inherit its variables
        for variable in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            if variable.startswith(RANK_VARIABLES):
                pids.setdefault(int(variable.partition(b"=")[2]), pid)
    return [pids[rank] for rank in range(len(pids))]


def has_ended(pid):
    return _status(pid)[:1] in ([], ["Z"])


def cpu_seconds(pids):
    return sum(int(ticks) for pid in pids for ticks in _status(pid)[11:13]) / os.sysconf("SC_CLK_TCK")


def resident_bytes(pid):
    return int(_status(pid)[21]) * os.sysconf("SC_PAGE_SIZE")
