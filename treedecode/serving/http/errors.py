"""Gives every failure a status and OpenAI's error object."""

import sys
import traceback
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ...errors import InvalidRequest, NotFound, Unauthorized, Unavailable
from ...questions.fields import InvalidField

RETRY_SECONDS = {429: "1", 503: "5"}
TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if status in RETRY_SECONDS:
        headers["Retry-After"] = RETRY_SECONDS[status]
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return json_response(body, status, headers)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    message, field, code = str(error), None, None
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, InvalidField):
        status, field, code = 400, error.field, error.code
    elif isinstance(error, InvalidRequest):
        status = 400
    elif isinstance(error, Unauthorized):
        status, code = 401, "invalid_api_key"
    elif isinstance(error, NotFound):
        status, field, code = 404, "model", "model_not_found"
    elif isinstance(error, Unavailable):
        status = 503
    else:
        status, message = 500, f"the server failed with {type(error).__name__}; its log says where"
        # The error's own message may quote a prompt, so it stays out of the log.
        print(f"treedecode: {type(error).__name__} in a request", file=sys.stderr)
        traceback.print_tb(error.__traceback__)
    kind = TYPES.get(status, "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}
