"""The narrow interface under `Store`: bounded operations that the engine does and the client forwards."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..errors import InvalidRequest
from ..kernels.abi import ATTEND_SIGHT_BYTES, DECODE_SIGHT_BYTES, STEP_SEQUENCES, STEP_SIGHTS
from .geometry import Geometry
from .options import Options
from .remote import Remote
from .tensors import Tensor


class Handle(NamedTuple):
    number: int
    geometry: Geometry
    metadata: str


class Work:
    """One sequence's share of a step: store `k` and `v`, if given, then attend with `q`."""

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
        # Set only inside an upload: the queries then see its tokens, and so many keys follow the last query.
        self.later = later

    def for_heads(self, q_heads: slice, kv_heads: slice) -> "Work":
        k, v = self.k and self.k.heads(kv_heads), self.v and self.v.heads(kv_heads)
        return Work(self.sequence, self.layer, self.q.heads(q_heads), k, v, self.at, self.later)

    def check(self, geometry: Geometry) -> None:
        geometry.check_queries(self.q.shape)
        if self.k is not None and self.v is not None:
            geometry.check_tokens(self.k.shape, self.v.shape)


def step_rows(works: list[Work]) -> int:
    """The size of a step, which bounds its states, its queries and its new tokens."""
    rows = 0
    for work in works:
        queries, heads, _ = work.q.shape
        rows += heads * (queries if work.k is None else max(queries, work.k.shape[0]))
    return rows


def check_options(works: list[Work], options: Options) -> None:
    for work in works:
        options.check(work.q.shape[1])
    for work, sight in zip(works, options.sights, strict=False):
        sight.check(work.q.shape[0], work.q.shape[1], work.later or 0)


def fits_one_step(works: list[Work], geometry: Geometry, options: Options) -> bool:
    """Whether checked works of one geometry are within what `Driver.step` takes."""
    q_heads = works[0].q.shape[1]
    for work in works:
        if work.q.shape[1] != q_heads or not work.q.shape[0]:
            return False
    if options.sights:
        sight_bytes = sum(sight.bytes for sight in options.sights)
        if len(works) > STEP_SIGHTS or sight_bytes > (DECODE_SIGHT_BYTES if works[0].k else ATTEND_SIGHT_BYTES):
            return False
    return step_rows(works) <= geometry.step_rows and len(works) <= STEP_SEQUENCES


def check_batch(sequences: list[int], geometries: list[Geometry]) -> None:
    if len(set(sequences)) < len(sequences):
        raise InvalidRequest("a batch holds the same sequence twice: decode its tokens together, or in two calls")
    for geometry in geometries:
        if geometry.layout is not geometries[0].layout:
            raise InvalidRequest(f"the sequences of a batch must have one geometry, not {geometries[0]} and {geometry}")


def check_range(start: int, stop: int, layer: int, length: int) -> None:
    if not start <= stop <= length:
        raise InvalidRequest(f"cannot read tokens {start} to {stop} of layer {layer}, whose length is {length}")


class Driver(Protocol):
    """Sequences are known by number, and arguments have passed the checks that need no state.

    A method marked `Remote` is also an operation of the wire protocol. The client's forwarding and the server's
    checks both follow from its signature.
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
    def reserve(self, sequence: int, tokens: int) -> None: ...
    @Remote(writes=True)
    def free(self, sequence: int) -> None: ...
    def close(self) -> None: ...

    @Remote(in_upload=True, large_reply=True)
    def read(self, sequence: int, layer: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """At most `chunk_tokens` tokens."""

    @Remote(arrays=2, writes=True)
    def append(self, sequence: int, layer: int, k: Tensor, v: Tensor, at: int | None) -> None:
        """At most `chunk_tokens` tokens."""

    def step(self, works: list[Work], options: Options) -> tuple[Any, Any]:
        """The output and, if asked for, the log-sum-exp of all works end to end, like the first `q`."""

    def takes_whole(self, work: Work, options: Options) -> bool:
        """Whether `step` takes this one work although it does not fit one step."""

    def weights(
        self, work: Work, options: Options, lse: Tensor, start: int, stop: int, top: int | None
    ) -> tuple[np.ndarray, ...]:
        """The float32 weights of keys [start, stop). With `top`, the largest of them and their positions, as
        `weights.largest` gives them. At most STEP_WEIGHTS in all."""

    def weights_writer(self, work: Work, options: Options) -> Callable[[Tensor, Tensor], None] | None:
        """If there is one, a function that takes the log-sum-exp and puts all weights into `zeros_beside(work.q)`."""

    @Remote(writes=True)
    def begin(self, sequences: list[int], layer: int, tokens: list[int], at: list[int | None]) -> None:
        """Opens an upload: makes room for so many tokens in each sequence, and keeps other writers out."""

    @Remote(arrays=2, in_upload=True)
    def fill(self, sequence: int, layer: int, k: Tensor, v: Tensor) -> None:
        """Stores an upload's next tokens, which nobody else sees yet."""

    @Remote(in_upload=True)
    def end(self, sequences: list[int], layer: int, commit: bool) -> None:
        """Closes an upload, and adds all of its tokens or none."""
