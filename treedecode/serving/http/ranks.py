"""The front's end of the link. It hands each event to its request at once, and never waits for a client."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence

from ...errors import InvalidRequest, Unavailable
from ...transformers.batching.messages import Cancel, Failed, Prefilled, Scored, Started, Token
from ..link import Carried, Link
from ..messages import Load
from ..text.answer import Answer
from ..text.choice import Delta
from .metrics import Metrics, RequestMetrics


class OpenRequest:
    def __init__(self, answer: Answer, on_delta: Callable[[Delta], None], metrics: RequestMetrics) -> None:
        self.answer, self.on_delta, self.metrics = answer, on_delta, metrics
        # The result is the error, if there was one.
        self.outcome: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()


class Ranks:
    def __init__(self, link: Link) -> None:
        self._link, self._loop, self.metrics = link, asyncio.get_running_loop(), Metrics()
        self._requests: dict[int, OpenRequest] = {}  # The key is the id of an order.
        self.ended: asyncio.Future[str] = self._loop.create_future()  # The result says why.
        self._loop.add_reader(link.socket, self._read)

    def check_alive(self) -> None:
        if self.ended.done():
            raise Unavailable(self.ended.result())

    @contextlib.contextmanager
    def running(
        self, answer: Answer, on_delta: Callable[[Delta], None], arrival: float
    ) -> Iterator["asyncio.Future[Exception | None]"]:
        """Yields the request's outcome. Leaving the block before that cancels the request."""
        self.check_alive()
        request = OpenRequest(answer, on_delta, RequestMetrics(self.metrics, answer.orders, arrival))
        self._requests.update((order.id, request) for order in answer.orders)
        self.send(answer.orders)
        try:
            yield request.outcome
        finally:
            self._close(request, None)

    def send(self, messages: Sequence[Carried]) -> None:
        if messages and not self.ended.done():
            self._link.send(messages)
            if self._link.unsent:
                self._loop.add_writer(self._link.socket, self._write)

    def dispatch(self, events: list[Carried]) -> None:
        for event in events:
            if isinstance(event, Started | Scored | Prefilled | Token):
                if request := self._requests.get(event.id):
                    self._advance(request, event)
            elif isinstance(event, Load):
                self.metrics.set_load(event)
            elif isinstance(event, Failed):
                if event.id is None:
                    self._end(event.message)
                elif request := self._requests.get(event.id):
                    self._close(request, (InvalidRequest if event.is_invalid else Unavailable)(event.message))

    def _advance(self, request: OpenRequest, event: Started | Scored | Prefilled | Token) -> None:
        try:
            deltas, cancels = ([], []) if isinstance(event, Started) else request.answer.add(event)
            self.send(cancels)
            request.metrics.record(event, deltas)
            for delta in deltas:
                request.on_delta(delta)
        except Exception as error:  # One request's failure must not cost the others their events.
            self._close(request, error)
        if request.answer.is_complete:
            self._close(request, None)

    def _close(self, request: OpenRequest, error: Exception | None) -> None:
        ids = [order.id for order in request.answer.orders if self._requests.pop(order.id, None)]
        if not request.answer.is_complete:
            self.send([Cancel(number) for number in ids])
        if not request.outcome.done():
            request.outcome.set_result(error)

    def _end(self, why: str) -> None:
        if not self.ended.done():
            self.ended.set_result(why)
            self._loop.remove_reader(self._link.socket)
            for request in list(self._requests.values()):
                self._close(request, Unavailable(why))

    def _read(self) -> None:
        self.dispatch(self._link.receive())
        if self._link.closed:
            self._end("the model's ranks have stopped")

    def _write(self) -> None:
        self._link.flush()
        if not self._link.unsent:
            self._loop.remove_writer(self._link.socket)
