"""The file through which clients find a service."""

import contextlib
import ipaddress
import json
import os
import socket
import subprocess
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ... import checks
from ...errors import Error, InvalidRequest, Unavailable

TOUCH_SECONDS = 10  # A service touches its file this often, so that other nodes can tell that it is alive.
# This script reads the file's content, waits until the service's exit closes the pipe, and removes the unchanged file.
CLEANUP_SCRIPT = 'IFS= read -r ours; read -r nothing; [ "$(cat "$1")" = "$ours" ] && rm -f "$1"'
_cleanup_processes: list[subprocess.Popen[bytes]] = []  # Holding them keeps their pipes open until the exit.


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    node: str
    token: str = field(repr=False)
    url: str | None = None  # These two are set if the service runs a model.
    model: str | None = None

    @classmethod
    def read(cls, path: Path) -> "Endpoint":
        try:
            content = json.loads(path.read_bytes())
            host, node, token = (checks.name(content[key]) for key in ("host", "node", "token"))
            port = checks.integer("port", content["port"], 1, 65535)
            return cls(host, port, node, token, content.get("url"), content.get("model"))
        except OSError as error:
            raise Unavailable(
                f"cannot read the endpoint file {path} ({error.strerror}): start the service with "
                "`mpirun -n N python -m treedecode.serve`, or name its endpoint file"
            ) from error
        except (ValueError, KeyError, TypeError) as error:
            raise InvalidRequest(f"{path} is not an endpoint file: JSON with host, port, node and token") from error

    @property
    def is_unreachable(self) -> bool:
        """Whether the service listens only on the loopback of another node."""
        return self.is_loopback and self.node != socket.gethostname()

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def publish(self, path: Path) -> None:
        content = json.dumps({key: value for key, value in asdict(self).items() if value is not None})
        _remove_after_exit(path, content)
        try:
            with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".treedecode-") as file:  # Its mode is 0600.
                file.write(content)
                file.flush()
                os.link(file.name, path)  # Unlike a rename, this fails if another service was quicker.
        except OSError as error:
            raise Unavailable(f"cannot write the endpoint file {path} ({error.strerror}): choose another") from error

    def withdraw(self, path: Path) -> None:
        with contextlib.suppress(Error, OSError):
            if Endpoint.read(path) == self:
                path.unlink()


def _remove_after_exit(path: Path, content: str) -> None:
    """A separate process removes the file. That also works after SIGKILL, which a launcher sends when a rank dies."""
    command = ["/bin/sh", "-c", CLEANUP_SCRIPT, "treedecode-cleanup", str(path)]
    streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    _cleanup_processes.append(process := subprocess.Popen(command, bufsize=0, start_new_session=True, **streams))
    assert process.stdin
    process.stdin.write(f"{content}\n".encode())
