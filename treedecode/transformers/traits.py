"""What a model needs from its cache."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from . import attention
from .recurrent_layers import Recurrence, State
from .tensorless_cache import FixedLengthCache


@dataclass(frozen=True)
class Traits:
    geometry: dict[str, Any]  # These are the keywords of `create`. With cut weights they count this rank's heads.
    reads: tuple[tuple[int, int | None], ...]  # Each attention reads a layer of the sequence, within a window.
    recurrence: Recurrence
    chunk: int | None  # Some layers attend only within chunks of this size.
    rope_switch: int | None  # With `longrope`, a text of more tokens rotates all its keys by other frequencies.
    first_position: int

    @property
    def shares_keys(self) -> bool:
        return len(self.reads) > self.geometry["layers"]

    @property
    def reads_positions(self) -> bool:
        """Whether a call's attention or RoPE follows from one length, which the rows of a batch do not share."""
        return bool(self.chunk or self.rope_switch)

    @property
    def runs_by_rows(self) -> bool:
        """Whether padding would change the results, or a chunk cannot be divided among copies of the weights."""
        return bool(self.recurrence or self.shares_keys or self.reads_positions)

    def crosses_switch(self, cached: int, total: int) -> bool:
        return self.rope_switch is not None and cached <= self.rope_switch < total

    def stand_in(self, length: int, is_latent: bool, state: State | None = None) -> FixedLengthCache:
        return FixedLengthCache(self.recurrence.layers(state), length, is_latent)


class AttentionCall(NamedTuple):
    layer: int
    q: Any
    k: Any
    v: Any
    options: dict[str, Any]


def no_attention(layer: int, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
    return q.new_zeros((*q.shape[:3], (k if v is None else v).shape[3]))


def dry_run(model: Any, tokens: Any, positions: Any, cache: FixedLengthCache) -> list[AttentionCall]:
    """Calls the model as if attention returned zeros. No store is involved."""
    calls = []

    def record(layer: int, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
        calls.append(AttentionCall(layer, q, k, v, options))
        return no_attention(layer, q, k, v, options)

    inputs = {"input_ids": tokens, "position_ids": positions, attention.cache_keyword(model): cache}
    with torch.no_grad():
        attention.run_with(model, record, lambda: model(**inputs, use_cache=True))
    return calls
