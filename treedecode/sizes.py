"""Parses and formats sizes such as 512MiB, and token counts such as 128k."""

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


def parse_tokens(what: str, count: str, limit: int) -> int:
    """As is usual for context lengths, 128k is 131,072 tokens and 1M is 1,048,576."""
    match = re.fullmatch(r"\s*(\d{1,18}(?:[,_]\d{3}){0,5}(?:\.\d+(?=[km]))?)([km]?)\s*", count.lower())
    if not match:
        raise InvalidRequest(f"{what} must be a count such as 120000, 128k or 1M, not {checks.shown(count)}")
    return checks.integer(what, int(float(match[1].replace(",", "")) * UNITS.get(match[2] + "ib", 1)), 1, limit)


def format_size(count: float) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if count >= UNITS[unit.lower()]:
            return f"{count / UNITS[unit.lower()]:.1f} {unit}"
    return f"{count:.0f} B"
