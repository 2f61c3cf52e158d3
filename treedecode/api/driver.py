"""The operations under `Store`, which the engine runs and the client forwards to the service.

Most have a size limit, and slicing.py cuts larger calls to fit. `takes_whole` and `weights_writer` bypass the limit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..errors import InvalidRequest
from ..kernels.abi import ATTEND_MASKING_BYTES, DECODE_MASKING_BYTES, STEP_MASKINGS, STEP_SEQUENCES
from .geometry import Geometry, LayerShape
from .options import Options
from .remote import Remote
from .tensors import Tensor


class Handle(NamedTuple):
    number: int
    geometry: Geometry
    metadata: str


class Work:
    """Describes one sequence's part of a step: append `k` and `v`, if given, then attend with `q`."""

    __slots__ = ("at", "k", "later", "layer", "q", "sequence", "v")

    def __init__(
        self,
        sequence: int,
        layer: int,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        at: int | None = None,
        later: int | None = None,
    ) -> None:
        self.sequence, self.layer, self.q, self.k, self.v, self.at = sequence, layer, q, k, v, at
        # This counts the keys after the last query. It is set only in an upload, whose tokens the queries then see.
        self.later = later

    def for_heads(self, q_heads: slice, kv_heads: slice) -> "Work":
        k, v = self.k and self.k.heads(kv_heads), self.v and self.v.heads(kv_heads)
        return Work(self.sequence, self.layer, self.q.heads(q_heads), k, v, self.at, self.later)

    def part(self, sequence: int, start: int, stop: int) -> "Work":
        k, v = self.k and self.k.tokens(start, stop), self.v and self.v.tokens(start, stop)
        return Work(sequence, self.layer, self.q.tokens(start, stop), k, v)

    def queries_only(self, q: Tensor) -> "Work":
        return Work(self.sequence, self.layer, q, later=self.later)

    @property
    def new_tokens(self) -> int:
        return self.k.shape[0] if self.k else 0

    def check(self, shape: LayerShape) -> None:
        shape.check_queries(self.q.shape)
        if self.k is not None and self.v is not None:
            shape.check_tokens(self.k.shape, self.v.shape)


def step_rows(works: list[Work]) -> int:
    """Counts a step's rows (tokens times query heads), which bound the memory for its states and its inputs."""
    rows = 0
    for work in works:
        queries, heads, _ = work.q.shape
        rows += heads * (queries if work.k is None else max(queries, work.k.shape[0]))
    return rows


def check_options(works: list[Work], options: Options) -> None:
    for work in works:
        options.check(work.q.shape[1])
    for work, masking in zip(works, options.maskings, strict=False):
        masking.check(work.q.shape[0], work.q.shape[1], work.later or 0)


def fits_one_step(works: list[Work], shape: LayerShape, options: Options) -> bool:
    """Returns whether the works fit the limits of one step. They must be checked already, and have one shape."""
    q_heads = works[0].q.shape[1]
    for work in works:
        if work.q.shape[1] != q_heads or not work.q.shape[0]:
            return False
    if options.maskings:
        masking_bytes = sum(masking.bytes for masking in options.maskings)
        if len(works) > STEP_MASKINGS or masking_bytes > (DECODE_MASKING_BYTES if works[0].k else ATTEND_MASKING_BYTES):
            return False
    return step_rows(works) <= shape.step_rows and len(works) <= STEP_SEQUENCES


def check_batch(sequences: list[int], geometries: list[Geometry], layers: list[Any]) -> LayerShape:
    """Returns the shape of these layers, which must all be alike."""
    if len(set(sequences)) < len(sequences):
        raise InvalidRequest("a batch holds the same sequence twice: decode its tokens together, or in two calls")
    shapes = [geometry.shapes[geometry.check_layer(layer)] for geometry, layer in zip(geometries, layers, strict=True)]
    for geometry, shape in zip(geometries, shapes, strict=True):
        if shape is not shapes[0]:
            raise InvalidRequest(f"the sequences of a batch must have one geometry, not {geometries[0]} and {geometry}")
    return shapes[0]


def check_range(start: int, stop: int, layer: int, length: int) -> None:
    if not start <= stop <= length:
        raise InvalidRequest(f"cannot read tokens {start} to {stop} of layer {layer}, whose length is {length}")


class Attends(Protocol):
    def step(self, works: list[Work], options: Options) -> tuple[Any, Any]:
        """Returns the output and the optional log-sum-exp, concatenated over the works, in the first `q`'s library."""

    def takes_whole(self, work: Work, options: Options) -> bool:
        """Returns whether `step` can run this work unsliced, even though it exceeds the limits of one step."""


class Driver(Attends, Protocol):
    """Identifies sequences by number. The caller has already made the checks that do not depend on cached state.

    A method marked `Remote` is also an operation of the wire protocol. The client's forwarding and the server's checks
    are both derived from its signature.
    """

    @Remote(reply_field="sequence", defaults={"metadata": "{}"})
    def create(self, geometry: Geometry, name: str | None, metadata: str) -> int: ...
    @Remote(collective=False)
    def open(self, name: str) -> Handle: ...
    @Remote(background=True)
    def save(self, sequence: int, snapshot: str) -> None: ...
    @Remote(background=True)
    def load(self, snapshot: str, name: str | None) -> Handle: ...
    @Remote(collective=False, large_reply=True)
    def names(self) -> list[str]: ...
    @Remote()
    def stats(self) -> dict[str, Any]: ...
    @Remote(collective=False, in_upload=True)
    def length(self, sequence: int, layer: int) -> int: ...
    @Remote(writes=True)
    def truncate(self, sequence: int, length: int) -> None: ...
    @Remote(reply_field="sequence", defaults={"replace": False})
    def fork(self, sequence: int, length: int | None, name: str | None, metadata: str | None, replace: bool) -> int: ...
    @Remote(writes=True)
    def reserve(self, sequence: int, tokens: int, at_once: int | None) -> None: ...
    @Remote(writes=True)
    def free(self, sequence: int) -> None: ...
    def close(self) -> None: ...

    @Remote(writes=True)
    def mark(self, sequences: list[int]) -> None: ...
    @Remote(writes=True)
    def unmark(self, sequence: int, length: int) -> None: ...
    @Remote(collective=False)
    def marks(self, sequence: int) -> list[list[int]]: ...
    @Remote()
    def marked_state(self, sequence: int, length: int) -> Handle: ...

    @Remote(in_upload=True, large_reply=True)
    def read(self, sequence: int, layer: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """One call covers at most `chunk_tokens` tokens."""

    @Remote(arrays=2, writes=True)
    def append(self, sequence: int, layer: int, k: Tensor, v: Tensor, at: int | None) -> None:
        """One call covers at most `chunk_tokens` tokens."""

    def weights(
        self, work: Work, options: Options, lse: Tensor, start: int, stop: int, top: int | None
    ) -> tuple[np.ndarray, ...]:
        """Returns the float32 softmax weights of keys [start, stop). One call covers at most STEP_WEIGHTS weights. With
        `top`, it returns only the largest weights and their positions, as `weights.largest` does."""

    def weights_writer(self, work: Work, options: Options) -> Callable[[Tensor, Tensor], None] | None:
        """Returns a function `write(lse, out)` that computes all weights at once, or None if the driver has none.

        A driver that has one serves one caller at a time, so the keys stay as they are without an upload."""

    @Remote(writes=True)
    def begin(self, sequences: list[int], layer: int, tokens: list[int], at: list[int | None]) -> None:
        """Opens an upload, which is an append in several calls. It allocates room and locks out other writers."""

    @Remote(arrays=2, in_upload=True)
    def fill(self, sequence: int, layer: int, k: Tensor, v: Tensor) -> None:
        """Stores an upload's next tokens. They stay invisible to other calls until it is committed."""

    @Remote(in_upload=True)
    def end(self, sequences: list[int], layer: int, commit: bool) -> None:
        """Closes an upload, and either commits all of its tokens or discards them."""
