"""The routes, and the path of a request from its body to its response."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ...errors import Unavailable
from ..text.choice import Delta
from ..text.model import ServedModel
from ..text.prepare import prepare
from ..text.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest, parse
from ..text.responses import Responses
from ..text.tokenizing import detokenize, tokenize
from .admission import Admission
from .errors import error_response, json_response
from .guard import Guard
from .ranks import Ranks
from .stream import EventStream

Result = TypeVar("Result")
Handler = Callable[[Request, bytes, Send], Awaitable[None]]
TOKEN_BYTES = 64  # This is roughly what a token's log-probabilities take in a response.


class Routes:
    def __init__(self, model: ServedModel, ranks: Ranks) -> None:
        self._model, self._ranks, self._admission = model, ranks, Admission(model.setup.max_num_seqs)
        self._created = int(time.time())

    def application(self) -> Starlette:
        posts: dict[str, Handler] = {
            "/v1/chat/completions": functools.partial(self._generate, ChatRequest),
            "/v1/completions": functools.partial(self._generate, CompletionRequest),
            "/tokenize": functools.partial(self._convert, TokenizeRequest, tokenize),
            "/detokenize": functools.partial(self._convert, DetokenizeRequest, detokenize),
        }
        routes = [Route(path, self._endpoint(handler), methods=["POST"]) for path, handler in posts.items()]
        routes += [Route(path, self._models) for path in ("/v1/models", "/v1/models/{name:path}")]
        routes += [Route("/health", self._health), Route("/metrics", self._metrics)]
        guard = Middleware(Guard, key=self._model.setup.api_key)
        return Starlette(routes=routes, middleware=[guard], exception_handlers={HTTPException: _refused})

    async def _health(self, request: Request) -> Response:
        self._ranks.check_alive()
        return json_response({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        setup, name = self._model.setup, request.path_params.get("name")
        self._model.check_name(name)
        entry = {"id": setup.name, "object": "model", "created": self._created, "owned_by": "treedecode"}
        entry["max_model_len"] = setup.max_model_len
        return json_response(entry if name else {"object": "list", "data": [entry]})

    async def _metrics(self, request: Request) -> Response:
        text = prometheus.generate_latest(self._ranks.metrics.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    def _endpoint(self, handler: Handler) -> Callable[[Request], Awaitable[ASGIApp]]:
        """The work happens in the response, so that it keeps its place among the open requests until it is sent."""

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            request = Request(scope, receive)
            with self._admission.admitted(request):
                body = await self._while_serving(self._admission.read_body(request))
                leaving = asyncio.ensure_future(receive())  # After the body, only a disconnect can come.
                try:
                    await _unless(leaving, handler(request, body, send), ClientDisconnect)
                finally:
                    leaving.cancel()

        async def endpoint(request: Request) -> ASGIApp:
            return respond

        return endpoint

    async def _convert(self, kind: Any, convert: Any, request: Request, body: bytes, send: Send) -> None:
        response = await self._in_thread(len(body), lambda: json_response(convert(self._model, parse(kind, body))))
        await response(request.scope, request.receive, send)

    async def _generate(self, kind: Any, request: Request, body: bytes, send: Send) -> None:
        arrival = time.monotonic()
        answer = await self._in_thread(len(body), lambda: prepare(self._model, parse(kind, body)))
        responses = Responses(self._model, answer)
        if answer.request.stream:
            stream = EventStream(responses, answer.request.stream_options.include_usage)
            with self._ranks.running(answer, stream.add, arrival) as outcome:
                await stream.send_until(outcome, send)
            return
        deltas: list[Delta] = []
        with self._ranks.running(answer, deltas.append, arrival) as outcome:
            if error := await outcome:
                raise error
        size = TOKEN_BYTES * answer.usage()["total_tokens"] if answer.orders[0].logprobs is not None else 0
        response = await self._admission.in_thread(size, lambda: json_response(responses.whole(deltas)))
        await response(request.scope, request.receive, send)

    async def _in_thread(self, size: int, work: Callable[[], Result]) -> Result:
        return await self._while_serving(self._admission.in_thread(size, work))

    async def _while_serving(self, work: Awaitable[Result]) -> Result:
        return await _unless(self._ranks.ended, work, lambda: Unavailable(self._ranks.ended.result()))


async def _unless(event: "asyncio.Future[Any]", work: Awaitable[Result], error: Callable[[], Exception]) -> Result:
    """Returns the result of the work. If the event comes first, this cancels the work and raises the error."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task, event], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        raise error()
    finally:
        task.cancel()


async def _refused(request: Request, error: Any) -> Response:
    if error.status_code in (404, 405):
        error.detail = f"there is no route {request.method} {request.scope['path'][:200]!a}"
    return error_response(error)
