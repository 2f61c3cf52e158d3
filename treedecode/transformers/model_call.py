"""Runs one call of the model on a sharded cache. A sequence leaves out left padding, and masks hide the rest."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..api.sequence import Sequence
from ..api.store import Store
from ..errors import InvalidRequest
from . import attention
from .cache import ShardedCache
from .identity import identify
from .padding import PADDING, UNKNOWN, leading_padding


def extend(
    cache: ShardedCache,
    tokens: np.ndarray,
    visible: np.ndarray | None,
    call: Callable[[], Any],
    attend: attention.Attend | None = None,
) -> Any:
    """Runs `call`, which calls the model on `tokens`. `visible` is its attention mask over all slots."""
    all_tokens, visible = begin_call(cache, tokens, visible)
    skipped = leading_padding(all_tokens != PADDING)
    if cache.traits.runs_by_rows:  # Such a model is given no padding, and its sequences hold none.
        visible = np.ones_like(visible)
    masks = [_padding_mask(row[count:], cache.model.device) for row, count in zip(visible, skipped, strict=True)]
    pad_counts = np.maximum(skipped - cache.length, 0).tolist()
    attend = attend or BatchAttention(cache.store, cache.sequences, pad_counts, masks)
    with cache.growing_rows(all_tokens), _recurrent_layers(cache):
        return attention.run_with(cache.model, attend, call)


def begin_call(cache: ShardedCache, tokens: np.ndarray, visible: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Checks a call of the model on `tokens`. Returns the ids of all slots after it, and its mask over them."""
    cache.check_open()
    cache.ranks.check_same(tokens)
    cache.model_identity = cache.model_identity or identify(cache.model)
    cache.undo_failed_call()
    if not cache.length and cache.sequences[0].retain and UNKNOWN in tokens:
        cache.keep_whole_windows()  # Keys that token ids do not explain could not be made again after a `crop`.
    if len(tokens) != len(cache.sequences):
        if cache.length:
            raise InvalidRequest(f"the cache holds a batch of {len(cache.sequences)}, not {len(tokens)}: reset() it")
        cache.select_rows([0] * len(tokens))
    shape = len(tokens), cache.length + tokens.shape[1]
    visible = np.ones(shape, bool) if visible is None else visible
    if visible.shape != shape:
        raise InvalidRequest(
            f"attention_mask must cover the cached tokens and the new: {list(shape)}, not {list(visible.shape)}"
        )
    all_tokens = np.hstack([cache.tokens, tokens])
    if (visible & (all_tokens == PADDING)).any():
        raise InvalidRequest("attention_mask shows tokens that were padding before: pass the same mask again")
    if (visible != (all_tokens != PADDING)).any():  # The ids alone no longer explain the new keys.
        if cache.traits.runs_by_rows:
            raise InvalidRequest("attention_mask hides tokens that this model has already seen: reset() the cache")
        all_tokens[:, cache.length :][tokens != PADDING] = UNKNOWN
    return all_tokens, visible


@contextlib.contextmanager
def _recurrent_layers(cache: ShardedCache) -> Iterator[None]:
    """Within the block, the model finds the rows' recurrent states in the cache's layers."""
    if not cache.traits.recurrence:
        yield
        return
    idle = cache.layers
    try:
        with cache.resuming.states.running(cache.sequences, is_first=not cache.length) as cache.layers:
            yield
    finally:
        cache.layers = idle


def _padding_mask(visible: np.ndarray, device: Any) -> Any:
    """Returns a mask that starts at the first hidden key, if there is one. Padding between turns hides keys."""
    return None if visible.all() else torch.tensor(visible[visible.argmin() :], device=device)


class BatchAttention:
    """Serves one call of the model. `pad_counts` tells for each row how many of the new tokens are left padding."""

    def __init__(self, store: Store, seqs: list[Sequence], pad_counts: list[int], masks: list[Any]) -> None:
        self._store, self._seqs, self._pad_counts, self._masks = store, seqs, pad_counts, masks
        self._stored: set[int] = set()

    def __call__(self, layer: int, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
        seqs, pad_counts, masks = self._seqs, self._pad_counts, self._masks
        if layer in self._stored:  # A model whose layers share keys is never given padding.
            return torch.stack([seq.attend(queries, layer, **options) for seq, queries in zip(seqs, q, strict=True)])
        self._stored.add(layer)
        tokens, masked = q.shape[1], any(mask is not None for mask in masks)
        if len(seqs) == 1 and not pad_counts[0] and not masked:
            return seqs[0].decode(q[0], k[0], None if v is None else v[0], layer, **options)[None]
        rows = [row for row, count in enumerate(pad_counts) if count < tokens]
        if masked:
            full = [None if masks[row] is None else masks[row].expand(tokens - pad_counts[row], -1) for row in rows]
            options = options | {"mask": full}
        qs, ks, vs = ([None if x is None else x[row, pad_counts[row] :] for row in rows] for x in (q, k, v))
        results = self._store.decode([seqs[row] for row in rows], qs, ks, vs, layer, **options)
        out = q.new_zeros((*q.shape[:3], seqs[0]._shapes[layer].value_dim))
        for row, result in zip(rows, results, strict=True):
            out[row, pad_counts[row] :] = result
        return out
