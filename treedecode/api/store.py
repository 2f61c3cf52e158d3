"""The public interface that `Engine` and `Client` share."""

import threading
from typing import Any, TypeVar

from .. import checks
from ..errors import InvalidRequest
from . import slicing
from .driver import Driver, Handle, Work, check_batch, check_options, fits_one_step
from .geometry import Geometry, LayerShape
from .metadata import metadata_text
from .options import Options, parse_options
from .sequence import Sequence, optional_count, optional_name
from .tensors import Tensor, as_tensor, empty_like, kind_of

SomeStore = TypeVar("SomeStore", bound="Store")
CREATE_KEYWORDS = (*Geometry.__dataclass_fields__, "name", "metadata")


class Store:
    """A set of sequences whose caches are sharded over MPI ranks."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lock = threading.RLock()  # A sliced call makes several driver calls, which must not interleave.

    def create(
        self,
        *,
        kv_heads: int | list[int],
        head_dim: int | list[int],
        dtype: Any,
        layers: int = 1,
        name: str | None = None,
        value_dim: int | list[int] | None = None,
        values_in_keys: bool = False,
        retain: int | list[int | None] | None = None,
        metadata: dict[str, Any] | None = None,
        reproducible: bool = False,
        **unknown: Any,
    ) -> Sequence:
        """Creates an empty sequence. An unnamed one is freed when this store closes; a named one stays until freed."""
        checks.known_keywords("keyword", unknown, CREATE_KEYWORDS)
        geometry = Geometry.parse(kv_heads, head_dim, dtype, layers, value_dim, values_in_keys, retain, reproducible)
        text = metadata_text(metadata)
        with self._lock:
            number = self._driver.create(geometry, optional_name(name), text)
        return Sequence(self._driver, self._lock, Handle(number, geometry, text), name)

    def open(self, name: str) -> Sequence:
        with self._lock:
            return Sequence(self._driver, self._lock, self._driver.open(checks.name(name)), name)

    def load(self, snapshot: str, *, name: str | None = None) -> Sequence:
        """Loads a snapshot from the state directory as a new sequence. Any rank count or device may have saved it."""
        with self._lock:
            handle = self._driver.load(checks.snapshot_name(snapshot), optional_name(name))
        return Sequence(self._driver, self._lock, handle, name)

    def names(self) -> list[str]:
        with self._lock:
            return self._driver.names()

    def stats(self) -> dict[str, Any]:
        """Returns the topology and each rank's memory use. docs/api.md lists the keys."""
        with self._lock:
            return self._driver.stats()

    def decode(self, seqs: Any, q: Any, k: Any, v: Any, layer: int = 0, *, at: Any = None, **options: Any) -> Any:
        """Runs one decode step for a ragged batch. `q`, `k`, `v` and the result hold one array per sequence, in a list
        or stacked along the first axis. `at` is one length per sequence, or one for all."""
        works = self._parse_batch(seqs, q, k, v, layer, at)
        parsed = parse_options(options, len(works))
        check_options(works, parsed)
        if not works:
            return ([], []) if parsed.return_lse else []
        shape = seqs[0]._shapes[works[0].layer]
        with self._lock:
            outs, lses = self._decode(works, shape, parsed, None if isinstance(q, list | tuple) else q)
        return (outs, lses) if parsed.return_lse else outs

    def _parse_batch(self, seqs: Any, q: Any, k: Any, v: Any, layer: Any, at: Any) -> list[Work]:
        if not isinstance(seqs, list | tuple) or not all(isinstance(seq, Sequence) for seq in seqs):
            raise InvalidRequest(f"seqs must be a list of sequences, not {checks.shown(seqs)}")
        if any(seq._driver is not self._driver for seq in seqs):
            raise InvalidRequest("a sequence of the batch belongs to another store: open it through this one")
        if seqs:
            check_batch([seq._number for seq in seqs], [seq._geometry for seq in seqs], [layer] * len(seqs))
        if (lengths := checks.entries("at", at)) is None:
            lengths = [at] * len(seqs)
        columns: dict[str, list[Any]] = {"q": _unstack("q", q), "k": _unstack("k", k), "v": [], "at": lengths}
        latent = bool(seqs) and seqs[0].values_in_keys
        columns["v"] = (list(v) if isinstance(v, list | tuple) else [v] * len(seqs)) if latent else _unstack("v", v)
        for what, column in columns.items():
            if len(column) != len(seqs):
                raise InvalidRequest(f"{what} must hold one entry for each of {len(seqs)} sequences, not {len(column)}")
        if latent:
            columns["v"] = list(map(seqs[0]._shapes[layer].values, k, columns["v"]))
        works = []
        for seq, queries, keys, values, length in zip(seqs, *columns.values(), strict=True):
            works.append(Work(seq._number, int(layer), queries, keys, values, optional_count("at", length)))
            works[-1].check(seq._shapes[layer])
        return works

    def _decode(self, works: list[Work], shape: LayerShape, options: Options, stacked_q: Any) -> tuple[Any, Any]:
        one_kind = stacked_q is not None or len({kind_of(work.q.like) for work in works}) == 1
        if one_kind and fits_one_step(works, shape, options):
            out, lse = self._driver.step(works, options)
            return _split_by_sequence(out, works, stacked_q), None if lse is None else _split_by_sequence(
                lse, works, stacked_q
            )
        outs, lses = zip(*slicing.step(self._driver, shape, works, options), strict=True)
        return _stack_results(outs, stacked_q, False), _stack_results(
            lses, stacked_q, True
        ) if options.return_lse else None

    def close(self) -> None:
        """Frees the unnamed sequences and whatever else this store holds. Closing twice is harmless."""
        with self._lock:
            self._driver.close()

    def __enter__(self: SomeStore) -> SomeStore:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _unstack(what: str, arrays: Any) -> list[Tensor]:
    if isinstance(arrays, list | tuple):
        return [as_tensor(what, array) for array in arrays]
    stacked = as_tensor(what, arrays)
    if len(stacked.shape) != 4:
        raise InvalidRequest(
            f"{what} of a batch must be a list of arrays or have shape [sequences, tokens, heads, dim], "
            f"not {list(stacked.shape)}"
        )
    return stacked.unstack()


def _split_by_sequence(result: Any, works: list[Work], stacked_q: Any) -> Any:
    if stacked_q is not None:
        return result.reshape(len(works), -1, *result.shape[1:])
    return [result[span] for span in slicing.token_spans(works)]


def _stack_results(results: tuple[Any, ...], stacked_q: Any, float32: bool) -> Any:
    if stacked_q is None:
        return list(results)
    stacked = empty_like(stacked_q, (len(results), *results[0].shape), float32)
    for index, result in enumerate(results):
        stacked[index] = result
    return stacked
