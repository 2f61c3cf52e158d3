"""Measurements, as a table and as TSV with the hardware and versions that they were taken on."""

import csv
import datetime
import math
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..cli.output import out, print_table
from ..combine.world import library_name
from ..version import __version__

OURS = "treedecode"
COLUMNS = "case", "method", "microseconds", "ratio", "error", "note"


class Row(NamedTuple):
    case: str
    method: str
    microseconds: float
    error: float | None = None  # relative L2, against float64
    note: str = ""


def median_microseconds(call: Callable[[], object], repeats: int) -> float:
    """By the host's clock, after a fifth as many calls to warm up."""
    times = []
    for _ in range(repeats + repeats // 5 + 1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[-repeats:])


def save(rows: list[Row], setting: str, path: Path) -> None:
    context = _context(setting)
    with path.open("w", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerows([[*COLUMNS, *context], *([*line, *context.values()] for line in _lines(rows))])


def report(rows: list[Row], setting: str, path: Path) -> None:
    save(rows, setting, path)
    print_table(COLUMNS, _lines(rows))
    for key, value in _context(setting).items():
        out.print(f"{key}: {value}", soft_wrap=True)
    out.print(f"wrote {path}", soft_wrap=True)


def _lines(rows: list[Row]) -> list[list[str]]:
    """A ratio above 1 means that the method is slower than treedecode on the same case."""
    ours = {row.case: row.microseconds for row in rows if row.method == OURS}
    return [
        [
            case,
            method,
            f"{time:.2f}",
            f"{time / ours.get(case, math.nan):.3f}",
            "" if error is None else f"{error:.1e}",
            note,
        ]
        for case, method, time, error, note in rows
    ]


def _context(setting: str) -> dict[str, str]:
    return {"setting": setting, "cpu": _cpu(), "versions": _versions(), "date": datetime.date.today().isoformat()}


def _cpu() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"


def _versions() -> str:
    loaded = [
        sys.modules[name] for name in ("numpy", "cupy", "torch", "flashinfer", "transformers") if name in sys.modules
    ]
    versions = [f"treedecode {__version__}", f"Python {platform.python_version()}", library_name()]
    versions += [f"{module.__name__} {module.__version__}" for module in loaded]
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        versions.append(f"cuDNN {sys.modules['torch'].backends.cudnn.version()}")
    return ", ".join(versions)
