"""Helpers for what commands print. Rich's markup is off, so that brackets in a user's text are printed as is."""

import functools
import io
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ParamSpec

import typer
from rich.console import Console
from rich.table import Column, Table

from ..errors import Error, InvalidRequest
from ..sizes import format_size

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)
Arguments = ParamSpec("Arguments")


def reporting_errors(command: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Wraps a command so that a treedecode error prints one line and exits with status 1, without a traceback."""

    @functools.wraps(command)
    def run(*args: Arguments.args, **keywords: Arguments.kwargs) -> None:
        try:
            command(*args, **keywords)
        except Error as error:
            err.print(f"error: {error}", soft_wrap=True)
            raise typer.Exit(1) from None

    return run


def escape_what_cannot_be_encoded() -> None:
    # Batch jobs often run under a locale that lacks the characters of an answer or a name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def check_writable(path: Path) -> None:
    """Checks early, so that a long command does not fail at its very end."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InvalidRequest(f"cannot write {path}: name a file in a directory that exists and is writable")


def print_table(columns: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    table = Table(*(Column(column, overflow="fold") for column in columns), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    # Without a terminal, Rich would assume 80 columns and wrap the numbers in a batch log.
    (out if out.is_terminal else Console(markup=False, highlight=False, emoji=False, width=999)).print(table)


def print_topology(stats: dict[str, Any]) -> None:
    ranks = stats["ranks"]
    summary = (
        f"{len(ranks)} rank(s) on {stats['nodes']} node(s); combine: {stats['combine']} ({stats['combine_reason']})"
    )
    out.print(summary, soft_wrap=True)
    plain, sizes = ("rank", "node", "host", "device", "description"), ("used_bytes", "capacity_bytes")
    rows = ([*(rank[key] for key in plain), *(format_size(rank[key]) for key in sizes)] for rank in ranks)
    print_table(["rank", "node", "host", "device", "hardware", "cache used", "capacity"], rows)
