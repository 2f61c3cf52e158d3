"""Starts a service that lives as long as its client."""

import logging
import math
import os
import shutil
import subprocess
import tempfile
import time
import weakref
from pathlib import Path
from typing import Any

from .. import checks
from ..errors import Error, SnapshotError, Unavailable
from ..settings import ServiceSettings
from . import launcher
from .client import Client
from .client.discovery import open_channel, remove_stale_endpoint, stop_service

log = logging.getLogger(__name__)
START_SECONDS = 300
STOP_SECONDS = 20
TIMEOUT_SECONDS = 60


def spawn(ranks: int = 2, **flags: Any) -> Client:
    """Starts the service on this machine under `mpirun`, and returns its client. Closing that stops the service.

    `flags` are the service's, as in `cache_size="1GiB"`.
    """
    ranks = checks.integer("ranks", ranks, 1, 4096)
    service = ServiceProcess(ranks, checked_flags(flags))
    try:
        service.wait_until_ready()
        return Client(open_channel(service.endpoint_file, None, TIMEOUT_SECONDS), service.stop)
    except BaseException:
        service.stop()
        raise


def checked_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the parsed values of the flags that were given."""
    parsed = vars(ServiceSettings.parse(flags))
    return {name: parsed[name] for name, value in flags.items() if value is not None}


def owner_flag() -> str:
    """A service with this flag stops when this process ends, however that ends."""
    return f"--owner-pid={os.getpid()}"


def service_command(ranks: int) -> list[str]:
    return launcher.mpirun(ranks, "-m", "treedecode.serve", owner_flag())


def flag_arguments(flags: dict[str, Any]) -> list[str]:
    given = {name.replace("_", "-"): value for name, value in flags.items() if value is not False}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]


class ServiceProcess:
    """The `mpirun` that runs a service. It is stopped by `stop`, or at the latest when this process ends."""

    def __init__(self, ranks: int, flags: dict[str, Any]) -> None:
        command = service_command(ranks)
        if "endpoint_file" in flags:
            remove_stale_endpoint(Path(flags["endpoint_file"]))  # Otherwise it would be taken for the new service's.
        directory = Path(tempfile.mkdtemp(prefix="treedecode-"))
        flags = {"endpoint_file": directory / "endpoint.json"} | flags
        self.endpoint_file, self._log = Path(flags["endpoint_file"]).absolute(), directory / "service.log"
        self._start_seconds = math.inf if flags.get("restore") else START_SECONDS  # A restore has its own time-out.
        with self._log.open("wb") as output:
            # It gets a session of its own, so that Ctrl-C reaches only the caller.
            self.process = subprocess.Popen(
                command + flag_arguments(flags),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=launcher.SHARED_CORES_ENV | launcher.environment(),
                start_new_session=True,
            )
        self._finalizer = weakref.finalize(self, _stop, self.process, self.endpoint_file, directory, os.getpid())

    def stop(self) -> None:
        """A client holds this bound method, which keeps this object's finalizer from stopping the service early."""
        self._finalizer()

    def _read_log(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._start_seconds
        while not self.endpoint_file.exists():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise Unavailable(f"the service did not start. Its log ends:\n{self._read_log()[-3000:].strip()}")
            time.sleep(0.01)
        for line in self._read_log().splitlines():
            if " WARNING " in line:
                log.warning("%s", line)


def _stop(process: subprocess.Popen[bytes], endpoint_file: Path, directory: Path, owner: int) -> None:
    if os.getpid() != owner:  # A forked child is exiting.
        return
    try:
        if process.poll() is None:  # Otherwise the file may by now be another service's.
            stop_service(endpoint_file, STOP_SECONDS)
    except Error as error:
        process.terminate()
        if isinstance(error, SnapshotError):
            raise
    finally:
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        shutil.rmtree(directory, ignore_errors=True)
