"""The flags, checks and output that the benchmarks share."""

import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from ...bench.harness import Row
from ...bench.harness.processes import describe_ranks
from ...bench.reporting import tables
from ...comm.world import launched_ranks
from ...engine.engine import Engine
from ...errors import InvalidRequest, Unavailable
from ...kernels.abi import BLOCK_BYTES
from ..output import err, out, print_table

Output = Annotated[Path, typer.Option("--output", "-o", help="The TSV file to write.")]
Ranks = Annotated[
    int | None, typer.Option(min=1, help="Start so many ranks on this machine.", show_default="those of mpirun")
]
Peers = Annotated[bool, typer.Option(help="Also time the other libraries that are installed.")]


def check_alone() -> None:
    if launched_ranks() > 1:
        raise InvalidRequest("this benchmark runs as one process: start it without mpirun")


def check_installed(package: str, extra: str) -> None:
    if not importlib.util.find_spec(package):
        raise Unavailable(f"this needs {package}: install treedecode with the extra {extra}")


def check_multiple(tokens: int, unit: int) -> None:
    if tokens % unit:
        raise InvalidRequest(f"--tokens must be a multiple of {unit}, not {tokens}")


def probe(device: str, kernel: str = "auto") -> tuple[str, str]:
    """Returns the device that an engine picks and a description of the ranks. That device stays current."""
    with Engine(device=device, kernel=kernel, cache_size=BLOCK_BYTES) as engine:
        return engine.device, describe_ranks(engine)


def collect(measurements: Iterable[Row], setting: str, path: Path) -> list[Row]:
    """Saves after each row, so that a job which runs out of time keeps what it has measured."""
    rows = []
    for row in measurements:
        err.print(f"timed {row.method}: {row.case}" + (f", {row.size}" if row.size else ""))
        rows.append(row)
        tables.save(rows, setting, path)
    return rows


def report(rows: list[Row], setting: str, path: Path) -> None:
    tables.save(rows, setting, path)
    lines = tables.cells(rows)
    columns = [column for column in tables.COLUMNS if any(line[column] for line in lines)]
    print_table(columns, ([line[column] for column in columns] for line in lines))
    for key, value in tables.context(setting).items():
        out.print(f"{key}: {value}", soft_wrap=True)
    out.print(f"wrote {path}", soft_wrap=True)
