"""Starts and ends the ranks of a command that runs on several."""

import contextlib
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any

import typer

from ..combine.world import launched_ranks, world
from ..errors import CacheFull, Error, InvalidRequest, SnapshotError
from ..service import launcher
from .output import err

LAUNCHED = "TREEDECODE_LAUNCHED"


@contextlib.contextmanager
def ending_all_ranks() -> Iterator[None]:
    """A refusal reaches every rank, and the first reports it. Any other failure aborts those that would wait."""
    try:
        yield
    except typer.Exit:
        raise
    except (InvalidRequest, CacheFull, SnapshotError):
        if launched_ranks() > 1 and world().rank:
            raise typer.Exit(1) from None
        raise
    except Exception as error:
        if launched_ranks() == 1:
            raise
        err.print(f"error: {error}" if isinstance(error, Error) else traceback.format_exc(), soft_wrap=True)
        time.sleep(0.1)  # Launchers drop output that is still on its way.
        world().Abort(1)


@contextlib.contextmanager
def on_ranks(ranks: int | None) -> Iterator[Any]:
    """Yields the world. With `ranks`, this process instead runs its own command line under mpirun, and exits."""
    if ranks and LAUNCHED not in os.environ:
        if launched_ranks() > 1:
            raise InvalidRequest("--ranks starts its own mpirun: use one or the other")
        command = launcher.mpirun(ranks, "-m", "treedecode", *sys.argv[1:])
        raise typer.Exit(subprocess.call(command, env=launcher.environment() | {LAUNCHED: "1"}))
    comm = world()
    with ending_all_ranks():
        yield comm
