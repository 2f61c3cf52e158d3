"""A handle on one sequence's cache."""

import json
import threading
from typing import Any

import numpy as np

from .. import checks
from . import slicing, weights
from .driver import Driver, Handle, Work, check_options, fits_one_step
from .geometry import MAX_TOKENS
from .metadata import metadata_text
from .options import DEFAULTS, Options, parse_options
from .tensors import as_tensor


def token_count(what: str, value: Any) -> int:
    return checks.integer(what, value, 0, MAX_TOKENS)


def optional_count(what: str, value: Any) -> int | None:
    return None if value is None else token_count(what, value)


def optional_name(name: Any) -> str | None:
    return None if name is None else checks.name(name)


class Sequence:
    """The keys and values of one context, for every layer. Get one from a store's `create` or `open`."""

    def __init__(self, driver: Driver, lock: threading.RLock, handle: Handle, name: str | None) -> None:
        self._driver, self._lock, self._handle = driver, lock, handle
        self._number, self._geometry = handle.number, (geometry := handle.geometry)
        self._shapes = geometry.shapes
        self._valid_sizes: tuple[Any, ...] = ()  # A call with these sizes is known to be valid and to fit one step.
        self.name = name
        self.layers, self.kv_heads, self.dtype = geometry.layers, geometry.kv_heads, geometry.dtype
        self.head_dim, self.value_dim = geometry.head_dim, geometry.value_dim
        self.values_in_keys, self.retain = geometry.values_in_keys, geometry.retain
        self.reproducible = geometry.reproducible

    def __repr__(self) -> str:
        geometry = ", ".join(f"{key}={value!r}" for key, value in self._geometry.as_dict().items())
        return f"Sequence(name={self.name!r}, {geometry})"

    @property
    def metadata(self) -> dict[str, Any]:
        """Returns a copy of the metadata given to `create` or `fork`."""
        return json.loads(self._handle.metadata)

    def append(self, k: Any, v: Any, layer: int = 0, *, at: int | None = None) -> None:
        """Appends `k` and `v` [tokens, kv_heads, dim] atomically. If given, `at` must equal the current length."""
        layer, at = self._geometry.check_layer(layer), optional_count("at", at)
        shape = self._shapes[layer]
        keys, values = as_tensor("k", k), shape.values(k, v)
        shape.check_tokens(keys.shape, values.shape)
        with self._lock:
            slicing.append(self._driver, shape, self._number, layer, keys, values, at)

    def attend(self, q: Any, layer: int = 0, **options: Any) -> Any:
        """Computes attention for `q` [tokens, q_heads, head_dim], the queries of the sequence's last tokens."""
        work = Work(self._number, self._geometry.check_layer(layer), as_tensor("q", q))
        return self._step(work, parse_options(options))

    def decode(self, q: Any, k: Any, v: Any, layer: int = 0, *, at: int | None = None, **options: Any) -> Any:
        """Appends `k` and `v`, then attends with `q`, in one step."""
        layer, at = self._geometry.check_layer(layer), None if at is None else token_count("at", at)
        values = self._shapes[layer].values(k, v) if self.values_in_keys else as_tensor("v", v)
        work = Work(self._number, layer, as_tensor("q", q), as_tensor("k", k), values, at)
        return self._step(work, parse_options(options) if options else DEFAULTS)

    def _step(self, work: Work, options: Options) -> Any:
        shape = self._shapes[work.layer]
        sizes = shape, work.q.shape, work.k and work.k.shape, work.v and work.v.shape
        with self._lock:
            if sizes != self._valid_sizes or (options is not DEFAULTS and options.has_arrays):
                work.check(shape)
                check_options([work], options)
                self._valid_sizes = sizes if fits_one_step([work], shape, options) else ()
            if self._valid_sizes:
                result = self._driver.step([work], options)
            else:
                (result,) = slicing.step(self._driver, shape, [work], options)
        return result if options.return_lse else result[0]

    def weights(self, q: Any, layer: int = 0, *, top: int | None = None, **options: Any) -> Any:
        """Returns the softmax weights [tokens, q_heads, length], or (weights, positions) of the `top` largest."""
        work, parsed = Work(self._number, self._geometry.check_layer(layer), as_tensor("q", q)), parse_options(options)
        top = None if top is None else checks.integer("top", top, 1, MAX_TOKENS)
        work.check(self._shapes[work.layer])
        check_options([work], parsed)
        with self._lock:
            return weights.weights(self._driver, self._shapes[work.layer], work, parsed, top)

    def length(self, layer: int = 0) -> int:
        with self._lock:
            return self._driver.length(self._number, self._geometry.check_layer(layer))

    def read(self, layer: int = 0, start: int = 0, stop: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the keys and values of tokens [start, stop) as NumPy arrays. An 8-bit cache yields float32."""
        layer = self._geometry.check_layer(layer)
        start, stop = token_count("start", start), optional_count("stop", stop)
        with self._lock:
            return slicing.read(self._driver, self._shapes[layer], self._number, layer, start, stop)

    def truncate(self, length: int) -> None:
        """Cuts every layer to at most `length` tokens."""
        with self._lock:
            self._driver.truncate(self._number, token_count("length", length))

    def fork(
        self,
        length: int | None = None,
        *,
        name: str | None = None,
        metadata: dict[str, Any] | None = None,
        replace: bool = False,
    ) -> "Sequence":
        """Returns a copy-on-write copy of the first `length` tokens. With `replace`, an existing sequence of that name
        is freed in the same step."""
        length, name = optional_count("length", length), optional_name(name)
        text = None if metadata is None else metadata_text(metadata)
        with self._lock:
            number = self._driver.fork(self._number, length, name, text, checks.flag("replace", replace))
        return Sequence(self._driver, self._lock, Handle(number, self._geometry, text or self._handle.metadata), name)

    def reserve(self, tokens: int, *, at_once: int | None = None) -> None:
        """Allocates room for `tokens` more tokens in every layer. Call it before capturing `decode` in a CUDA graph.

        Layers with `retain` get room for only `at_once` beyond what they retain, since they free as much as they take.
        """
        # A service of an earlier release does not know the field.
        limit = {} if at_once is None or not self.retain else {"at_once": token_count("at_once", at_once)}
        with self._lock:
            self._driver.reserve(self._number, token_count("tokens", tokens), **limit)

    def save(self, snapshot: str) -> None:
        """Writes a snapshot to the state directory, and atomically replaces any earlier one of that name."""
        with self._lock:
            self._driver.save(self._number, checks.snapshot_name(snapshot))

    def free(self) -> None:
        with self._lock:
            self._driver.free(self._number)
