"""Measurements, and TSV files of them with the hardware and versions that they were taken on."""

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

from ..combine.world import library_name
from ..errors import InvalidRequest
from ..version import __version__

OURS = "treedecode"
ROUNDS, ROUND_SECONDS = 3, 0.1
COUNTS = "size", "read_bytes", "flops", "sent_bytes", "peak_bytes"
COLUMNS = "case", "method", "microseconds", "ratio", "error", *COUNTS, "note"


class Row(NamedTuple):
    case: str
    method: str
    microseconds: float
    error: float | None = None  # relative L2, against float64
    note: str = ""
    size: int | None = None  # the tokens, ranks or sequences that a series of one case varies
    read_bytes: int | None = None  # this and `flops` are what the case needs, by calculation
    flops: int | None = None
    sent_bytes: int | None = None
    peak_bytes: int | None = None


def median_microseconds(call: Callable[[], object], repeats: int) -> float:
    """By the host's clock, after a fifth as many calls to warm up."""
    times = []
    for _ in range(repeats + repeats // 5 + 1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[-repeats:])


def back_to_back_microseconds(call: Callable[[], object], wait: Callable[[], object]) -> float:
    """The median over rounds of calls, each ended by `wait`. A call of more than half a second is timed once."""

    def seconds(calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - start) / calls

    once = seconds(1)
    return 1e6 * (
        once if once > 0.5 else statistics.median(seconds(int(ROUND_SECONDS / once) + 1) for _ in range(ROUNDS))
    )


def cells(rows: list[Row]) -> list[dict[str, str]]:
    """By column. A ratio above 1 means that the method is slower than treedecode on the same case and size."""
    ours = {(row.case, row.size): row.microseconds for row in rows if row.method == OURS}
    lines = []
    for row in rows:
        ratio = row.microseconds / ours.get((row.case, row.size), math.nan)
        shown = row._asdict() | {
            "microseconds": f"{row.microseconds:.2f}",
            "ratio": None if math.isnan(ratio) else f"{ratio:.3f}",
            "error": None if row.error is None else f"{row.error:.1e}",
        }
        lines.append({column: "" if shown[column] is None else str(shown[column]) for column in COLUMNS})
    return lines


def save(rows: list[Row], setting: str, path: Path) -> None:
    common = context(setting)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [*COLUMNS, *common], delimiter="\t", lineterminator="\n")
        writer.writeheader()
        writer.writerows(line | common for line in cells(rows))


def load(path: Path) -> tuple[list[Row], str]:
    """The rows, and what they were measured on."""
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            lines = list(csv.DictReader(file, delimiter="\t", restval=""))
        if not lines:
            raise ValueError("it has no rows")
        return [_parsed(line) for line in lines], "{setting}; {cpu}; {date}".format_map(lines[0])
    except KeyError as error:
        raise InvalidRequest(f"cannot read {path}: it has no column {error}, or no tabs between columns") from error
    except (OSError, ValueError, csv.Error) as error:
        raise InvalidRequest(f"cannot read {path} as a UTF-8 table from `treedecode bench`: {error}") from error


def _parsed(line: dict[str, str]) -> Row:
    error = float(line["error"]) if line["error"] else None
    counts = (int(line[column]) if line[column] else None for column in COUNTS)
    return Row(line["case"], line["method"], float(line["microseconds"]), error, line["note"], *counts)


def context(setting: str) -> dict[str, str]:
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
