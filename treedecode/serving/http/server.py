"""The life of the front process: it waits for the setup, loads the tokenizer, and serves while the ranks do."""

import asyncio
import contextlib
import gc
import resource
import select
import socket
import sys
from collections.abc import Iterator
from typing import Any

import uvicorn

from ...transformers.batching.messages import Failed
from ..link import Carried, Link
from ..messages import Ready, Setup
from ..text.model import ServedModel
from .ranks import Ranks
from .routes import Routes

FAREWELL_SECONDS = 1.0  # Clients have so long to take their errors.
KEEP_ALIVE_SECONDS = 75  # This outlasts clients' own limits, so that none reuses a connection just as it closes.


class Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # They stay ignored.


def run(connected: socket.socket, listener: socket.socket) -> int:
    """Returns the exit status."""
    link = Link(connected)
    messages: list[Carried] = []
    while not messages and not link.closed:
        select.select([connected], [], [])
        messages = link.receive()
    if not messages or not isinstance(setup := messages.pop(0), Setup):
        return 0
    try:
        model = ServedModel.load(setup)
    except Exception as error:  # Rank 0 reports it.
        link.send([Failed(None, str(error))])
        return 1
    with contextlib.suppress(ValueError, OSError):  # Each client takes a file descriptor.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sys.setswitchinterval(0.001)  # While a thread prepares a request, the loop waits this long after each system call.
    gc.freeze()  # A collection that visits all of torch and transformers would be a gap in every stream.
    asyncio.new_event_loop().run_until_complete(serve(model, link, messages, listener))
    return 0


async def serve(model: ServedModel, link: Link, early: list[Carried], listener: socket.socket) -> None:
    ranks = Ranks(link)
    config = uvicorn.Config(
        Routes(model, ranks).application(),
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    server = Server(config)
    serving = asyncio.ensure_future(server.serve([listener]))
    ranks.send([Ready()])
    ranks.dispatch(early)
    ends: list[asyncio.Future[Any]] = [serving, ranks.ended]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    server.should_exit = True
    for finished in (await asyncio.wait([serving], timeout=FAREWELL_SECONDS))[0]:
        finished.result()
