"""Starts servers of OpenAI's API on this machine, ours or a peer's."""

import contextlib
import os
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import openai

from ...errors import Unavailable
from ...service import launcher

START_SECONDS = 600


@contextlib.contextmanager
def running(command_for: Callable[[int, Path], list[str]]) -> Iterator[openai.OpenAI]:
    """`command_for` is given a free port and a scratch folder. Yields a client once the server answers."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port, key = taken.getsockname()[1], secrets.token_hex()
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, timeout=3600)
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+b") as log, client:
        environment = launcher.environment() | {"TREEDECODE_API_KEY": key}
        process = subprocess.Popen(
            command_for(port, Path(folder)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )
        try:
            _wait_until_healthy(client, process)
            yield client
        except openai.APIError as error:
            ending = Path(log.name).read_text(errors="replace")[-3000:].strip()
            raise Unavailable(f"a server has failed ({error}). Its log ends:\n{ending}") from error
        finally:
            launcher.end(process)


def _wait_until_healthy(client: openai.OpenAI, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while True:
        try:
            client.get(str(client.base_url.join("/health")), cast_to=str, options={"timeout": START_SECONDS})
        except openai.APIConnectionError:
            if process.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.2)
        else:
            return


def our_flags(port: int, folder: Path) -> list[str]:
    return [f"--http-port={port}", f"--endpoint-file={folder / 'endpoint.json'}", f"--owner-pid={os.getpid()}"]
