"""Starts an mpirun that a command watches over: the command gets the signals, and copies the ranks' output."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

from ..service import launcher

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
INTERRUPTED = 75  # This is EX_TEMPFAIL, which tells a script that the same command will resume.
ABORTED = 128 + signal.SIGINT
POLL_SECONDS = 0.05


def queue_signals() -> list[int]:
    """From now on, the STOP_SIGNALS are only appended to the list that this returns."""
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: signals.append(number))
    return signals


@contextlib.contextmanager
def own_mpirun(command: list[str], variables: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    """It gets a session of its own, because mpirun would kill the ranks on Ctrl-C."""
    environment = launcher.SHARED_CORES_ENV | launcher.environment() | variables
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=environment, start_new_session=True
    )
    try:
        yield process
    finally:
        launcher.end(process)


def copy_output(process: subprocess.Popen[bytes]) -> bool:
    """Waits briefly for output, and returns whether there may be more."""
    assert process.stdout
    was_running = process.poll() is None
    if not select.select([process.stdout], [], [], POLL_SECONDS)[0]:
        return was_running
    if data := os.read(process.stdout.fileno(), 1 << 16):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    else:
        time.sleep(POLL_SECONDS)
    return bool(data)
