"""Tells the user of a model server how to reach it. This goes to standard output, apart from the log."""

import contextlib
import getpass
import os
import shlex
from urllib.parse import urlsplit

from ...settings import ServiceSettings, api_key_of
from ..protocol.endpoint import Endpoint


def announce(endpoint: Endpoint, settings: ServiceSettings) -> None:
    lines = [f"serving {endpoint.model} at {endpoint.url}", f"the API key is {_where_the_key_is(settings)}"]
    if login := os.environ.get("TREEDECODE_LOGIN_HOST"):
        lines += _tunnel(endpoint, login)
    with contextlib.suppress(OSError):  # A reader that has left must not end the service.
        os.write(1, os.fsencode("\n".join(lines) + "\n"))


def _where_the_key_is(settings: ServiceSettings) -> str:
    if not api_key_of(settings):
        return f'the "token" in {settings.endpoint_file}'
    return "the one from --api-key or $TREEDECODE_API_KEY"


def _tunnel(endpoint: Endpoint, login: str) -> list[str]:
    url = urlsplit(str(endpoint.url))
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may have no name for the user.
        user = "USER"
    hops = ["-J", f"{user}@{login}", f"{user}@{endpoint.node}"] if endpoint.is_loopback else [f"{user}@{login}"]
    command = shlex.join(["ssh", "-N", "-L", f"{url.port}:{url.netloc}", *hops])
    return [f"to reach it from your own machine at http://127.0.0.1:{url.port}{url.path}, run there:", f"  {command}"]
