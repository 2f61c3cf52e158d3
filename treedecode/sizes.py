"""Byte counts as people write them."""

import re
from typing import Any

from . import checks
from .errors import InvalidRequest

UNITS = {"": 1, "b": 1}
for power, prefix in enumerate("kmgt", start=1):
    UNITS |= {prefix + "b": 1000**power, prefix + "ib": 1024**power}


def parse_size(what: str, size: Any) -> int:
    if not isinstance(size, str):
        return checks.integer(f"{what}, in bytes,", size, 0, 1 << 60)
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d+)?)\s*([a-z]*)\s*", size.lower())
    if not match or match[2] not in UNITS:
        raise InvalidRequest(f"{what} must be a size such as 512MiB or 60GB, not {checks.shown(size)}")
    return int(float(match[1]) * UNITS[match[2]])


def format_size(count: float) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if count >= UNITS[unit.lower()]:
            return f"{count / UNITS[unit.lower()]:.1f} {unit}"
    return f"{count:.0f} B"
