"""Checks the key of each request, and answers for a route that raises."""

import hmac

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...errors import Unauthorized
from .errors import error_response


class Guard:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def watched_send(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            if scope["path"] != "/health":
                self._check_key(Headers(scope=scope).get("authorization", ""))
            await self._app(scope, receive, watched_send)
        except Exception as error:
            if not isinstance(error, ClientDisconnect):
                response = error_response(error)
                if not has_begun:
                    await response(scope, receive, send)

    def _check_key(self, header: str) -> None:
        scheme, _, key = header.partition(" ")
        if not hmac.compare_digest(key.strip().encode("latin-1"), self._key) or scheme.lower() != "bearer":
            raise Unauthorized("the API key is missing or wrong; send the header `Authorization: Bearer KEY`")
