"""Hands a command's work over to ranks that it starts, and passes its signals on to them.

The command and rank 0 share a private folder. It holds the work, a mark once the ranks handle signals, and their exit
status. The ranks themselves exit with 0, because some launchers answer any other status with a page of text.
"""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import typer

from ..comm.world import world
from ..errors import Unavailable
from ..service import launcher
from .output import err, reporting_errors
from .supervision import ABORTED, INTERRUPTED, copy_output, own_mpirun, queue_signals

WORK, READY, STATUS = "work.json", "ready", "status"


def hand_over(ranks: int, module: str, work: Any, saves: bool) -> int:
    """Runs a module that calls `take_over`, and returns the exit status. With `saves`, stopping takes a checkpoint."""
    signals = queue_signals()
    # The ranks see only mpirun's pipes, and would not update their progress in place.
    variables = {"FORCE_COLOR": "1"} if err.is_terminal else {}
    with tempfile.TemporaryDirectory(prefix="treedecode-") as name, open(Path(name, WORK), "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # The lock ends with this process, however that ends.
        json.dump(work, file)
        file.flush()
        with own_mpirun(launcher.mpirun(ranks, "-m", module, name), variables) as process:
            return _supervise(process, Path(name), signals, saves)


def _supervise(process: subprocess.Popen[bytes], folder: Path, signals: list[int], saves: bool) -> int:
    is_stopping = False
    while copy_output(process) or process.poll() is None:
        if not signals:
            continue
        if not (folder / READY).exists():  # Loading can take long, and leaves nothing to save.
            err.print("interrupted")
            return INTERRUPTED
        if signals.pop(0) == signal.SIGINT and is_stopping:
            if not saves:
                return ABORTED
            err.print("the cache is about to be saved: one more Ctrl-C discards this run's work", soft_wrap=True)
            saves = False
        elif not is_stopping:
            process.send_signal(signal.SIGUSR1)  # This is the one signal that every mpirun only passes on.
            is_stopping = True
    with contextlib.suppress(FileNotFoundError, ValueError):
        return int((folder / STATUS).read_text())
    if process.returncode == 1:  # A rank has said why.
        return 1
    raise Unavailable(f"the ranks ended early, and mpirun with status {process.returncode}")


def take_over(folder: Path, run: Callable[[Any, Callable[[], None]], None]) -> None:
    """`run` gets the work, and a function to call once all ranks handle the STOP_SIGNALS."""

    def start() -> None:
        work = None
        if is_first := world().rank == 0:
            file = (folder / WORK).open()
            work = json.load(file)
            threading.Thread(target=_stop_with_command, args=(file, folder), daemon=True).start()
        run(world().bcast(work), lambda: _tell(folder / READY, "") if is_first else None)

    status = 0
    try:
        reporting_errors(start)()
    except typer.Exit as end:
        status = end.exit_code
    if world().rank == 0:
        _tell(folder / STATUS, str(status))


def _tell(path: Path, text: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # The folder goes when the command is killed.
        path.write_text(text)


def _stop_with_command(file: IO[str], folder: Path) -> None:
    fcntl.flock(file, fcntl.LOCK_SH)
    shutil.rmtree(folder, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGUSR1)
