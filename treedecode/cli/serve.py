"""`treedecode serve` starts the service under an mpirun of its own, and stays until that ends."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from ..comm.world import launched_ranks
from ..errors import Error, InvalidRequest
from ..service.client.discovery import open_channel, remove_stale_endpoint
from ..service.spawn import checked_flags, flag_arguments, owner_flag, service_command
from ..settings import ServiceSettings
from . import flags
from .control import TIMEOUT_SECONDS
from .output import err
from .supervision import ABORTED, copy_output, own_mpirun, queue_signals


@flags.taking_service_flags
def serve(
    ranks: Annotated[int, Option(min=1, max=4096, help="Start this many ranks on this machine.")] = 1, **given: Any
) -> None:
    """Start the service on this machine. With --model, it serves that model over OpenAI's HTTP API."""
    if launched_ranks() > 1:
        raise InvalidRequest("`treedecode serve` starts its own mpirun: under yours, run `python -m treedecode.serve`")
    endpoint_file, passed = ServiceSettings.parse(given).endpoint_file, checked_flags(given)
    remove_stale_endpoint(endpoint_file)
    key, signals = passed.pop("api_key", None), queue_signals()
    variables = {"TREEDECODE_API_KEY": key} if key else {}  # Any user can read the ranks' command lines.
    with own_mpirun(service_command(ranks) + flag_arguments(passed), variables) as process:
        raise Exit(_supervise(process, endpoint_file, signals))


def _supervise(process: subprocess.Popen[bytes], endpoint_file: Path, signals: list[int]) -> int:
    """Signals go straight to rank 0, since an mpirun that gets SIGTERM leaves the ranks no time for a checkpoint."""
    leader, is_stopping = None, False
    while _copy_output_if_read(process) or process.poll() is None:
        has_signal = bool(signals)  # This is read first, so that a service that was ready by then is noticed.
        if leader is None and endpoint_file.exists():
            with contextlib.suppress(Error, OSError):
                leader = _own_leader(endpoint_file)
        if not has_signal:
            continue
        number = signals.pop(0)
        if leader is None:  # The ranks are still loading, so there is nothing to save.
            if number != signal.SIGUSR1:
                err.print("interrupted")
                return 128 + number
        elif number == signal.SIGINT and is_stopping:
            _send(leader, signal.SIGKILL)
            return ABORTED
        else:
            _send(leader, number)
            is_stopping |= number != signal.SIGUSR1
            if number == signal.SIGINT:
                err.print("stopping; one more Ctrl-C ends the ranks without waiting for a checkpoint", soft_wrap=True)
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _copy_output_if_read(process: subprocess.Popen[bytes]) -> bool:
    """A reader that has left, such as `head`, must not end the service."""
    try:
        return copy_output(process)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return True


def _own_leader(endpoint_file: Path) -> int | None:
    """Returns the process of rank 0, unless another service was quicker to write the file."""
    with contextlib.closing(open_channel(endpoint_file, None, TIMEOUT_SECONDS)) as channel:
        pid: int = channel.call("stats")["ranks"][0]["pid"]
    return pid if owner_flag().encode() in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0") else None


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
