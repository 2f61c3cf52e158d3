"""Prefills the prompts of a `model.generate` call. Rows that begin alike share those pages, whatever their padding."""

import collections

import numpy as np

from . import forward
from .cache import ShardedCache
from .padding import PADDING, common_prefix, leading_padding

FEWEST_SHARED = 16  # For fewer tokens, one call of the model for all rows is faster.


def prefill_batch(cache: ShardedCache, tokens: np.ndarray, chunk_tokens: int) -> None:
    """Caches all but the last slot of each row."""
    pads = leading_padding(tokens != PADDING)
    rows = [row[count:-1] for row, count in zip(tokens, pads, strict=True)]
    shared = 0 if any(PADDING in row for row in rows) else min(common_prefix(rows[0], row) for row in rows)
    slots = shared + int(pads.max())  # From here on, the rows can be prefilled as one batch.
    cached = min(max((common_prefix(row, prompt) for row in cache.tokens), default=0) for prompt in tokens)
    if shared >= FEWEST_SHARED and cached < slots:
        _prefill_shared(cache, rows[0][:shared], chunk_tokens)
        cache.select_rows([0] * len(rows))
        with cache.growing_rows(tokens[:, :slots]):
            for seq, row, count in zip(cache.sequences, rows, pads, strict=True):
                _prefill(cache.holding(seq, row[:shared]), row[None, : slots - count], chunk_tokens)
    else:
        cache.match_prefix(tokens)
    _prefill(cache, tokens[:, :-1], chunk_tokens)


def _prefill_shared(cache: ShardedCache, shared: np.ndarray, chunk_tokens: int) -> None:
    cache.drop_padding(shared)
    cache.match_prefix(np.append(shared, shared[-1])[None])  # A prompt's last token is never taken from the cache.
    if cache.recall:
        cache.recall(cache, shared)
    _prefill(cache, shared[None], chunk_tokens)


def _prefill(cache: ShardedCache, tokens: np.ndarray, chunk_tokens: int) -> None:
    stops = cache.resuming.stops(cache.length, max(cache.matched, cache.length), tokens.shape[1])
    collections.deque(forward.prefill(cache, tokens, chunk_tokens, stops), maxlen=0)
