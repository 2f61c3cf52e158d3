"""Sends an answer as server-sent events, at the pace of its reader."""

import asyncio
from typing import Any

import msgspec
from starlette.types import Send

from ...errors import Unavailable
from ..text.choice import Delta
from ..text.responses import Responses
from .errors import describe

PING_SECONDS = 3
MOST_UNREAD_CHUNKS = 16384
FEW_SCORES = 8  # A chunk with more is encoded in a thread, or it would hold up the other streams.
HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx would gather the events.
]


class EventStream:
    def __init__(self, responses: Responses, include_usage: bool) -> None:
        self._responses, self._include_usage = responses, include_usage
        self._unsent: list[bytes | Delta] = []
        self._changed, self._was_busy = asyncio.Event(), False

    def add(self, delta: Delta) -> None:
        if len(self._unsent) >= MOST_UNREAD_CHUNKS:
            self._unsent.clear()
            raise Unavailable(f"the client fell {MOST_UNREAD_CHUNKS} chunks behind, so its request was cancelled")
        self._unsent.append(delta if len(delta.scored) > FEW_SCORES else self._encode(delta))
        self._changed.set()

    async def send_until(self, outcome: "asyncio.Future[Exception | None]", send: Send) -> None:
        outcome.add_done_callback(lambda _: self._changed.set())
        await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
        pinging = asyncio.ensure_future(self._ping())
        try:
            while not outcome.done():
                await self._changed.wait()
                self._changed.clear()
                await self._send_unsent(send)
        finally:
            pinging.cancel()
        if error := outcome.result():
            self._unsent.append(_event(describe(error)[1]))
        elif self._include_usage:
            self._unsent.append(_event(self._responses.usage_chunk()))
        self._unsent.append(b"data: [DONE]\n\n")
        await self._send_unsent(send)
        await send({"type": "http.response.body"})

    def _encode(self, delta: Delta) -> bytes:
        return _event(self._responses.chunk(delta))

    async def _send_unsent(self, send: Send) -> None:
        parts, self._unsent, self._was_busy = self._unsent, [], True
        if all(isinstance(part, bytes) for part in parts):
            parts = [b"".join(part for part in parts if isinstance(part, bytes))]
        for part in parts:
            body = part if isinstance(part, bytes) else await asyncio.to_thread(self._encode, part)
            await send({"type": "http.response.body", "body": body, "more_body": True})

    async def _ping(self) -> None:
        """Comments keep clients and proxies from timing out during a long prefill."""
        while True:
            self._was_busy = False
            await asyncio.sleep(PING_SECONDS)
            if not self._was_busy and not self._unsent:
                self._unsent.append(b": ping\n\n")
                self._changed.set()
                await asyncio.sleep(0)  # The ping itself does not count as being busy.


def _event(content: Any) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"
