"""Runs a command on several MPI ranks, and makes sure that they all exit if one fails."""

import contextlib
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any

import typer

from ..comm.world import launched_ranks, world
from ..errors import CacheFull, Error, InvalidRequest, SnapshotError, Unavailable
from ..service import launcher
from .output import err

LAUNCHED = "TREEDECODE_LAUNCHED"
FAILING_SECONDS = 5  # A rank that has failed waits so long to see whether all others fail alike.


@contextlib.contextmanager
def ending_all_ranks() -> Iterator[None]:
    """Errors that all ranks raise together are reported by rank 0 alone. Any other error aborts the MPI job."""
    if launched_ranks() == 1:
        yield
        return
    failed = world().Dup()  # Only ranks that have failed use it, so it cannot meet a pending collective.
    try:
        yield
    except typer.Exit:
        raise
    except Exception as error:
        is_collective = isinstance(error, InvalidRequest | CacheFull | SnapshotError)
        if is_collective or (isinstance(error, Error) and _all_have(failed, str(error))):
            if failed.rank:
                raise typer.Exit(1) from None
            raise
        err.print(f"error: {error}" if isinstance(error, Error) else traceback.format_exc(), soft_wrap=True)
        time.sleep(0.1)  # Launchers drop output that is still on its way.
        world().Abort(1)
        os._exit(1)  # MPICH's abort can return before the launcher has ended this process.


def _all_have(failed: Any, message: str) -> bool:
    from ..comm.topology import wait  # It imports mpi4py.MPI, which must happen after `world`.

    try:
        wait([failed.Ibarrier()], FAILING_SECONDS)
    except Unavailable:
        return False
    return len(set(failed.allgather(message))) == 1


@contextlib.contextmanager
def failing_on_every_rank() -> Iterator[None]:
    """Raises any rank's error on all ranks. The wait has no time limit, since another rank may be downloading."""
    problem = None
    try:
        yield
    except Error as error:
        if launched_ranks() == 1:
            raise
        problem = str(error)
    if launched_ranks() > 1 and (problem := next(filter(None, world().allgather(problem)), None)):
        raise InvalidRequest(problem)


def refuse_under_mpirun() -> None:
    if launched_ranks() > 1:
        raise InvalidRequest("--ranks starts its own mpirun: use one or the other")


@contextlib.contextmanager
def on_ranks(ranks: int | None) -> Iterator[Any]:
    """Yields the world communicator. With `ranks`, it instead runs this command again under mpirun, and exits."""
    if ranks and LAUNCHED not in os.environ:
        refuse_under_mpirun()
        command = launcher.mpirun(ranks, "-m", "treedecode", *sys.argv[1:])
        raise typer.Exit(subprocess.call(command, env=launcher.environment() | {LAUNCHED: "1"}))
    comm = world()
    with ending_all_ranks():
        yield comm
