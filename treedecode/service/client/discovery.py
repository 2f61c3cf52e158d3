"""Finds a service by its endpoint file or address, to connect to it, stop it, or learn that it has ended."""

import contextlib
import dataclasses
import os
import re
import socket
import time
from pathlib import Path

from ... import checks
from ...errors import Error, InvalidRequest, Unauthorized, Unavailable
from ...settings import default_endpoint
from ..protocol.endpoint import Endpoint
from .channel import Channel

STALE_SECONDS = 60
PROBE_SECONDS = 2


def find_service(endpoint: str | os.PathLike[str] | None, token: str | None) -> Endpoint:
    """Reads an endpoint file, or parses host:port. An address does not tell the node, which is then left empty."""
    endpoint = default_endpoint() if endpoint is None else endpoint
    if not isinstance(endpoint, str | os.PathLike):
        raise InvalidRequest(f"endpoint must be a path or 'host:port', not {checks.shown(endpoint)}")
    if token is not None and not (isinstance(token, str) and len(token) <= checks.MAX_NAME_LENGTH):
        raise InvalidRequest("token must be the string from the service's endpoint file")
    address = re.fullmatch(r"\[?([^/]+?)\]?:(\d+)", endpoint) if isinstance(endpoint, str) else None
    if address and not os.path.exists(endpoint):
        token = os.environ.get("TREEDECODE_TOKEN") if token is None else token
        if not token:
            raise Unauthorized(
                f"{endpoint} needs the token from its endpoint file: pass token= or set TREEDECODE_TOKEN"
            )
        return Endpoint(address[1], checks.integer("port", int(address[2]), 1, 65535), "", token)
    found = Endpoint.read(Path(endpoint))
    if found.is_unreachable:
        raise Unavailable(
            f"the service of {endpoint} listens only on the loopback of another node, {found.node}: run the client "
            "there, reach it through an SSH tunnel, or start it with --host"
        )
    return found if token is None else dataclasses.replace(found, token=token)


def open_channel(endpoint: str | os.PathLike[str] | None, token: str | None, timeout: float) -> Channel:
    timeout = checks.seconds("timeout", timeout)
    found = find_service(endpoint, token)
    try:
        return Channel(found.host, found.port, found.token, timeout)
    except Unavailable as error:
        if found.node and isinstance(error.__cause__, ConnectionRefusedError):
            path = default_endpoint() if endpoint is None else endpoint
            raise Unavailable(f"the endpoint file {path} is stale: its service has ended. Start another") from error
        raise


def stop_service(endpoint: str | os.PathLike[str] | None, timeout: float, checkpoint: bool = True) -> None:
    """Returns once the service has removed its endpoint file and closed its connections."""
    with contextlib.closing(open_channel(endpoint, None, timeout)) as channel:
        channel.call("stop", checkpoint=checkpoint)
        with contextlib.suppress(Unavailable):
            channel.call("names")  # The only answer is the error with which the service closes its connections.


def remove_stale_endpoint(path: Path) -> None:
    """Removes a dead service's endpoint file, and refuses to touch any other file."""
    if not path.exists():
        return
    if path.stat().st_size and _is_alive(Endpoint.read(path), path):
        raise Unavailable(
            f"{path} belongs to a running service: end it with `treedecode stop`, or choose another --endpoint-file"
        )
    try:
        path.unlink()
    except OSError as error:
        raise Unavailable(f"cannot replace the endpoint file {path} ({error.strerror}): choose another") from error


def _is_alive(endpoint: Endpoint, path: Path) -> bool:
    if endpoint.node != socket.gethostname():
        return time.time() - path.stat().st_mtime < STALE_SECONDS
    try:
        Channel(endpoint.host, endpoint.port, endpoint.token, PROBE_SECONDS).close()
    except Error as error:
        return isinstance(error.__cause__, TimeoutError)  # A service that does not answer is busy, not gone.
    return True
