"""A `Store` whose operations run in a service."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from ...api.driver import Handle, Work
from ...api.options import DEFAULTS, Options
from ...api.rounding import host_queries, host_tokens
from ...api.store import Store
from ...api.tensors import Tensor, from_host
from ..protocol.frames import Frame
from ..protocol.operations import OPERATIONS, Operation
from ..protocol.options import encode_options
from .channel import Channel
from .discovery import open_channel


def connect(
    endpoint: str | os.PathLike[str] | None = None, *, token: str | None = None, timeout: float = 60
) -> "Client":
    """Connects to a running service.

    `endpoint` is an endpoint file or "host:port"; by default $TREEDECODE_ENDPOINT, else treedecode-endpoint.json.
    With "host:port" the token comes from `token` or $TREEDECODE_TOKEN. A call fails if the service is silent
    for `timeout` seconds. A busy service sends heartbeats, so a long call does not time out.
    """
    return Client(open_channel(endpoint, token, timeout))


class Client(Store):
    """A connection to a service. Get one from `connect` or `spawn`."""

    def __init__(self, channel: Channel, before_close: Callable[[], None] | None = None) -> None:
        super().__init__(RemoteDriver(channel, before_close))


class RemoteDriver:
    """Forwards each operation in one round trip. Arrays are rounded here, which halves what a float32 caller sends."""

    def __init__(self, channel: Channel, before_close: Callable[[], None] | None) -> None:
        self._channel, self._before_close = channel, before_close
        self._dtypes: dict[int, str] = {}  # The cache's dtype for each sequence that this client has seen.

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Provides the methods of `Driver` that are marked `Remote`."""
        if name not in OPERATIONS:
            raise AttributeError(name)
        return functools.partial(self._forward, OPERATIONS[name])

    def _forward(self, operation: Operation, /, *values: Any, **arguments: Any) -> Any:
        arguments.update(zip(operation.parameters, values, strict=False))
        if "k" in arguments:
            arguments["k"], arguments["v"] = self._round_tokens(arguments["sequence"], arguments["k"], arguments["v"])
        result = self._channel.call(operation.name, **arguments)
        if isinstance(result, Handle):
            self._dtypes[result.number] = result.geometry.dtype
        elif operation.name == "create":
            self._dtypes[result] = arguments["geometry"].dtype
        elif operation.name == "fork":
            self._dtypes[result] = self._dtypes[arguments["sequence"]]
        elif operation.name == "free":
            self._dtypes.pop(arguments["sequence"], None)
        return result

    def _round_tokens(self, sequence: int, k: Tensor, v: Tensor) -> list[np.ndarray]:
        dtype = self._dtypes.get(sequence, "float32")  # The service will refuse a sequence that has been freed.
        return [host_tokens("k", k, dtype), host_tokens("v", v, dtype)]

    def _request_step(self, op: str, works: list[Work], options: Options, *last: np.ndarray, **fields: Any) -> Any:
        arrays, entries = [], []
        for work in works:
            arrays.append(host_queries(work.q))
            if work.k and work.v:
                arrays += self._round_tokens(work.sequence, work.k, work.v)
            entries.append((work.layer, work.at, work.later))
        fields.update(op=op, sequences=[work.sequence for work in works], works=entries)
        if options is not DEFAULTS:
            fields["options"] = encode_options(options, arrays)
        arrays += last
        return self._channel.request(Frame(fields, arrays)).arrays

    def step(self, works: list[Work], options: Options) -> tuple[Any, Any]:
        results, like = self._request_step("decode" if works[0].k else "attend", works, options), works[0].q.like
        lse = from_host(like, results[1].copy(), keep_dtype=True) if options.return_lse else None
        return from_host(like, results[0].copy()), lse

    def weights(
        self, work: Work, options: Options, lse: Tensor, start: int, stop: int, top: int | None
    ) -> tuple[np.ndarray, ...]:
        results = self._request_step("weights", [work], options, lse.to_host(), start=start, stop=stop, top=top)
        return tuple(result.copy() for result in results)

    def takes_whole(self, work: Work, options: Options) -> bool:
        return False

    def weights_writer(self, work: Work, options: Options) -> None:
        return None

    def close(self) -> None:
        with contextlib.closing(self._channel):
            if self._before_close:
                self._before_close()
