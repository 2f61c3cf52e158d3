"""The recurrent state of each sequence. It lies on the model's device, and marks hold copies of it in the store."""

import contextlib
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..api import marks
from ..api.geometry import Geometry
from ..api.sequence import Sequence
from ..api.store import Store
from ..errors import InvalidRequest
from ..kernels.abi import PAGE_TOKENS
from ..kernels.layout import divide_up, stored_dim
from .recurrent_layers import Recurrence, State, assign, state_of

COPY_DIM = 256  # Snapshots depend on this.


def copy_shape(numbers: int, kv_heads: int) -> tuple[Geometry, int]:
    """A copy poses as the keys and values of so many tokens, which spreads it over the ranks and lets it be saved.

    With the heads of the model's own sequence, it suits any engine that can hold that.
    """
    dim = min(stored_dim(divide_up(numbers or 1, 2 * kv_heads * PAGE_TOKENS)), COPY_DIM)
    return Geometry.parse(kv_heads, dim, "float32"), divide_up(numbers, 2 * kv_heads * dim)


@dataclass(eq=False)
class _Live:
    tensors: State
    is_valid: bool = True  # A call that fails may leave some layers ahead of the others.


class States:
    """A sequence without a valid state here must be empty, or end at a mark."""

    def __init__(self, recurrence: Recurrence, store: Store, kv_heads: list[int]) -> None:
        self._recurrence, self._store = recurrence, store
        self.geometry, self.tokens = copy_shape(sum(recurrence.sizes), math.gcd(*kv_heads))
        self._live = weakref.WeakKeyDictionary[Sequence, _Live]()
        self._slots: State = recurrence.zeros(0)
        self._in_slots: list[weakref.ref[_Live]] = []

    def has(self, seq: Sequence) -> bool:
        return seq in self._live and self._live[seq].is_valid

    def forget(self, seq: Sequence) -> None:
        self._live.pop(seq, None)

    @torch.inference_mode(False)
    def copy(self, source: Sequence, fork: Sequence) -> None:
        if self.has(source):
            self._live[fork] = _Live([tensor.clone() for tensor in self._live[source].tensors])

    def _get(self, seq: Sequence) -> _Live:
        if not self.has(seq):
            tensors = self._recurrence.zeros(1)
            if length := seq.length():
                self._read(marks.marked_state(seq, length), tensors)
            self._live[seq] = _Live(tensors)
        return self._live[seq]

    def _read(self, stored: Sequence, tensors: State) -> None:
        try:
            numbers = np.concatenate([part.ravel() for part in stored.read()])
        finally:
            stored.free()
        sizes = self._recurrence.sizes
        if copy_shape(sum(sizes), stored._shapes[0].kv_heads) != (stored._geometry, len(numbers) // _width(stored)):
            raise InvalidRequest("the stored recurrent state has another size than this model's")
        parts = torch.from_numpy(numbers[: sum(sizes)]).to(tensors[0].device).split(sizes)
        assign(tensors, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)])

    def mark(self, seq: Sequence) -> None:
        tensors, stored = self._get(seq).tensors, self._store.create(**self.geometry.as_dict())
        try:
            stored.reserve(self.tokens)
            numbers = torch.cat([tensor.flatten().float() for tensor in tensors])
            padded = torch.nn.functional.pad(numbers, (0, self.tokens * _width(stored) - len(numbers)))
            stored.append(*padded.view(2, self.tokens, stored.kv_heads, -1))
            marks.mark(seq, stored)
        finally:
            stored.free()

    @contextlib.contextmanager
    def running(self, seqs: list[Sequence], is_first: bool) -> Iterator[list[Any]]:
        """Gives the cache layers for a call of the model that extends these sequences."""
        lives = [self._get(seq) for seq in seqs]
        rows = [live.tensors for live in lives]
        stacked = rows[0] if len(rows) == 1 else [torch.cat(parts) for parts in zip(*rows, strict=True)]
        layers = self._recurrence.layers(None if is_first else stacked)
        with _changing(lives):
            yield layers
            after = state_of(layers)
            for row, live in enumerate(lives):
                assign(live.tensors, [tensor[row : row + 1] for tensor in after])

    def slots(self, count: int) -> State:
        """Returns the first rows of the tensors that batches decode in. A graph needs their size to be final."""
        if self._slots and len(self._slots[0]) < count:
            self._vacate_slots(but=[])
            self._slots = self._recurrence.zeros(count)
        return [tensor[:count] for tensor in self._slots]

    @torch.inference_mode(False)
    def in_slots(self, seqs: list[Sequence]) -> contextlib.AbstractContextManager[None]:
        """Moves the states into the first slots, where they stay while the batch does. Decode within the result."""
        lives = [self._get(seq) for seq in seqs] if self._recurrence else []
        before = [live() for live in self._in_slots]
        if lives != before:
            staying = [live for live in lives if live in before]
            if staying != [live for live in before if live in staying]:  # Only states that keep their order can shift.
                staying = []
            self._vacate_slots(but=staying)
            moves = [(slot, before.index(live)) for slot, live in enumerate(lives) if live in staying]
            # In this order, no state is overwritten before it has moved. That spares a copy of the whole batch.
            down, up = [to for to, old in moves if to < old], [to for to, old in reversed(moves) if to > old]
            for slot in dict.fromkeys([*down, *up, *range(len(lives))]):
                views = [tensor[slot : slot + 1] for tensor in self._slots]
                assign(views, lives[slot].tensors)
                lives[slot].tensors = views
            self._in_slots = list(map(weakref.ref, lives))
        return _changing(lives)

    @torch.inference_mode(False)
    def _vacate_slots(self, but: list[_Live]) -> None:
        for live in (live() for live in self._in_slots):
            if live and live not in but:
                live.tensors = [tensor.clone() for tensor in live.tensors]
        self._in_slots = []


def _width(stored: Sequence) -> int:
    return 2 * stored._shapes[0].kv_heads * stored._shapes[0].head_dim


@contextlib.contextmanager
def _changing(lives: list[_Live]) -> Iterator[None]:
    for live in lives:
        live.is_valid = False
    yield
    for live in lives:
        live.is_valid = True
