"""What `Engine` and `Client` have in common, which is everything that a program sees."""

import itertools
import threading
from typing import Any, TypeVar

from .. import checks
from ..errors import InvalidRequest
from . import slicing
from .driver import Driver, Handle, Work, check_batch, check_options, fits_one_step
from .geometry import Geometry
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
        self._lock = threading.RLock()  # a sliced call is several driver calls, which no other may come between

    def create(
        self,
        *,
        kv_heads: int,
        head_dim: int,
        dtype: Any,
        layers: int = 1,
        name: str | None = None,
        value_dim: int | None = None,
        values_in_keys: bool = False,
        retain: int | list[int | None] | None = None,
        metadata: dict[str, Any] | None = None,
        reproducible: bool = False,
        **unknown: Any,
    ) -> Sequence:
        """An empty sequence. Without a name it goes when this store closes; with one it stays until freed."""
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
        """A new sequence from a snapshot in the state directory, whatever ranks and device wrote it."""
        with self._lock:
            handle = self._driver.load(checks.snapshot_name(snapshot), optional_name(name))
        return Sequence(self._driver, self._lock, handle, name)

    def names(self) -> list[str]:
        with self._lock:
            return self._driver.names()

    def stats(self) -> dict[str, Any]:
        """The topology and each rank's memory; docs/api.md lists the keys."""
        with self._lock:
            return self._driver.stats()

    def decode(self, seqs: Any, q: Any, k: Any, v: Any, layer: int = 0, *, at: Any = None, **options: Any) -> Any:
        """One step for a ragged batch. `q`, `k`, `v` and the result hold an array per sequence, in a list or along
        a first axis. `at` holds a length per sequence, or one for all."""
        works, geometries = self._batch(seqs, q, k, v, layer, at)
        parsed = parse_options(options, len(works))
        check_options(works, parsed)
        if not works:
            return ([], []) if parsed.return_lse else []
        with self._lock:
            outs, lses = self._decode(works, geometries[0], parsed, None if isinstance(q, list | tuple) else q)
        return (outs, lses) if parsed.return_lse else outs

    def _batch(self, seqs: Any, q: Any, k: Any, v: Any, layer: Any, at: Any) -> tuple[list[Work], list[Geometry]]:
        if not isinstance(seqs, list | tuple) or not all(isinstance(seq, Sequence) for seq in seqs):
            raise InvalidRequest(f"seqs must be a list of sequences, not {checks.shown(seqs)}")
        if any(seq._driver is not self._driver for seq in seqs):
            raise InvalidRequest("a sequence of the batch belongs to another store: open it through this one")
        if (lengths := checks.entries("at", at)) is None:
            lengths = [at] * len(seqs)
        columns: dict[str, list[Any]] = {"q": _unstack("q", q), "k": _unstack("k", k)}
        if seqs and seqs[0].values_in_keys:
            given = v if isinstance(v, list | tuple) else [v] * len(columns["k"])
            columns["v"] = [seqs[0]._geometry.values(keys, values) for keys, values in zip(k, given, strict=False)]
        else:
            columns["v"] = _unstack("v", v)
        for what, column in (columns | {"at": lengths}).items():
            if len(column) != len(seqs):
                raise InvalidRequest(f"{what} must hold one entry for each of {len(seqs)} sequences, not {len(column)}")
        geometries = [seq._geometry for seq in seqs]
        check_batch([seq._number for seq in seqs], geometries)
        works = []
        for seq, queries, keys, values, length in zip(seqs, *columns.values(), lengths, strict=True):
            checked_layer = seq._geometry.check_layer(layer)
            works.append(Work(seq._number, checked_layer, queries, keys, values, optional_count("at", length)))
            works[-1].check(seq._geometry)
        return works, geometries

    def _decode(self, works: list[Work], geometry: Geometry, options: Options, stacked_q: Any) -> tuple[Any, Any]:
        one_kind = stacked_q is not None or len({kind_of(work.q.like) for work in works}) == 1
        if one_kind and fits_one_step(works, geometry, options):
            out, lse = self._driver.step(works, options)
            return _split(out, works, stacked_q), None if lse is None else _split(lse, works, stacked_q)
        outs, lses = zip(*slicing.step(self._driver, geometry, works, options), strict=True)
        return _join(outs, stacked_q, False), _join(lses, stacked_q, True) if options.return_lse else None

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


def _split(result: Any, works: list[Work], stacked_q: Any) -> Any:
    if stacked_q is not None:
        return result.reshape(len(works), -1, *result.shape[1:])
    bounds = itertools.accumulate((work.q.shape[0] for work in works), initial=0)
    return [result[start:stop] for start, stop in itertools.pairwise(bounds)]


def _join(results: tuple[Any, ...], stacked_q: Any, float32: bool) -> Any:
    if stacked_q is None:
        return list(results)
    stacked = empty_like(stacked_q, (len(results), *results[0].shape), float32)
    for index, result in enumerate(results):
        stacked[index] = result
    return stacked
