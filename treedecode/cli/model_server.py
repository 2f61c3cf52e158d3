"""Finds the URL and the key of a model server, and opens a client for it."""

import contextlib
import dataclasses
import importlib.util
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from .. import checks
from ..errors import InvalidRequest, Unauthorized, Unavailable
from ..service.client.discovery import find_service, open_channel
from ..settings import api_key_in_environment, default_endpoint
from .control import TIMEOUT_SECONDS

if TYPE_CHECKING:
    from .model_client import ModelClient


class ModelServer(NamedTuple):
    url: str
    key: str


def find_model_server(endpoint: str | None) -> ModelServer | None:
    """Returns None for a service without a model."""
    endpoint, key = default_endpoint() if endpoint is None else endpoint, api_key_in_environment()
    if endpoint.startswith(("http://", "https://")):
        if not key:
            raise Unauthorized("a URL needs the server's API key: set TREEDECODE_API_KEY")
        return ModelServer(_checked_url(endpoint), key)
    # Asking the service also shows that it still runs, so no text goes to whoever has its port by now.
    with contextlib.closing(open_channel(endpoint, None, TIMEOUT_SECONDS)) as channel:
        stats = channel.call("stats")
    if "url" not in stats:
        return None
    found, node = find_service(endpoint, None), stats["ranks"][0]["host"]
    if dataclasses.replace(found, host=str(urlsplit(stats["url"]).hostname), node=node).is_unreachable:
        raise Unavailable(
            f"the model server listens at {stats['url']} on another node, {node}: open an SSH tunnel to that port, "
            "and give its URL as --endpoint"
        )
    return ModelServer(stats["url"], key or found.token)


def _checked_url(url: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if url.isprintable() and parts.hostname and parts.port != 0:
            return url if parts.path.strip("/") else f"{url.rstrip('/')}/v1"
    raise InvalidRequest(f"--endpoint {checks.shown(url)} is not a URL like http://127.0.0.1:8000/v1")


def open_client(server: ModelServer, model: str | None) -> "ModelClient":
    if not importlib.util.find_spec("openai"):
        raise Unavailable("talking to a model server needs the package openai: pip install openai")
    from .model_client import ModelClient

    return ModelClient(server.url, server.key, model)
