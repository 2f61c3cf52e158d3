"""Rank 0's handle on the front process, which speaks HTTP and text so that neither can stall a step."""

import contextlib
import select
import socket
import subprocess
import sys

from ..errors import InvalidRequest, Unavailable
from ..service.server.loop import listen
from ..transformers.batching.messages import Failed
from .link import Link
from .messages import Ready, Setup

START_SECONDS, EXIT_SECONDS = 600, 3


class Front:
    """It starts before the model is loaded, so that a taken port is noticed early and its imports cost no time."""

    def __init__(self, host: str, port: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs, listen(host, port, "--http-port") as listener:
            self.port: int = listener.getsockname()[1]
            inherited = theirs.fileno(), listener.fileno()
            command = [sys.executable, "-m", "treedecode.serving.http", *map(str, inherited)]
            # In a session of its own it outlives a killed job, for long enough to tell its clients.
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=inherited, start_new_session=True
            )
        self.link = Link(ours)

    def set_up(self, setup: Setup) -> list[object]:
        """Waits until the front answers requests, and returns any orders that have come with that news."""
        link, messages = self.link, list[object]()
        link.send([setup])
        while not (messages or link.closed):
            if not any(select.select([link.socket], [link.socket] * bool(link.unsent), [], START_SECONDS)):
                raise Unavailable(f"the HTTP front has not started within {START_SECONDS} s")
            link.flush()
            messages += link.receive()
        if messages and isinstance(messages[0], Failed):
            raise InvalidRequest(messages[0].message)
        if not (messages and isinstance(messages[0], Ready)):
            raise self.failure()
        return messages[1:]

    def failure(self) -> Unavailable:
        return Unavailable(f"the HTTP front has ended unexpectedly, with status {self._process.wait()}")

    def close(self, reason: str) -> None:
        self.link.send([Failed(None, reason)])
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        self.link.socket.close()
