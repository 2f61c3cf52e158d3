"""Writes and reads TSV files of measurements, with the hardware and versions that they were taken on."""

import csv
import datetime
import math
import os
import platform
import re
import sys
from pathlib import Path

from ...comm.world import library_name
from ...errors import InvalidRequest
from ...version import __version__
from ..harness import OURS, Row

COUNTS = "size", "read_bytes", "flops", "sent_bytes", "peak_bytes"
COLUMNS = "case", "method", "microseconds", "ratio", "error", *COUNTS, "note"
PREDICTED = "predicted by plan"
LIBRARIES = "numpy", "cupy", "torch", "flashinfer", "transformers"


def cells(rows: list[Row]) -> list[dict[str, str]]:
    """Formats each row by column. A ratio above 1 means slower than treedecode on the same case and size."""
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
    """Returns the rows, and what they were measured on."""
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
    """Returns the columns that all rows of a table have in common."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"
    versions = [f"treedecode {__version__}", f"Python {platform.python_version()}", library_name()]
    versions += [f"{name} {sys.modules[name].__version__}" for name in LIBRARIES if name in sys.modules]
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        versions.append(f"cuDNN {sys.modules['torch'].backends.cudnn.version()}")
    return {"setting": setting, "cpu": cpu, "versions": ", ".join(versions), "date": datetime.date.today().isoformat()}


def kind_and_tokens(row: Row) -> tuple[str, int]:
    """Reads a model benchmark's case, such as `token-4096`."""
    kind, _, tokens = row.case.partition("-")
    return kind, int(tokens)
