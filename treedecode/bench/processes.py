"""What a service's ranks on this machine use, from /proc."""

import os
from pathlib import Path

from ..api.store import Store


def _statuses(store: Store) -> list[list[str]]:
    texts = (Path(f"/proc/{rank['pid']}/stat").read_text() for rank in store.stats()["ranks"])
    return [text.rpartition(")")[2].split() for text in texts]


def resident_bytes(store: Store) -> int:
    return sum(int(status[21]) for status in _statuses(store)) * os.sysconf("SC_PAGE_SIZE")


def cpu_seconds(store: Store) -> list[float]:
    return [(int(status[11]) + int(status[12])) / os.sysconf("SC_CLK_TCK") for status in _statuses(store)]
