"""Attention for a padded batch. A row's sequence leaves out its left padding, and masks hide the rest."""

from typing import Any

import numpy as np
import torch

from ..api.sequence import Sequence
from ..api.store import Store

PADDING, UNKNOWN = -1, -2  # These stand in place of a token id.


def leading_padding(visible: np.ndarray) -> np.ndarray:
    """Counts each row's slots of left padding."""
    return np.where(visible.any(axis=1), visible.argmax(axis=1), visible.shape[1]) if visible.size else visible.sum(1)


def padding_mask(visible: np.ndarray, device: Any) -> Any:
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
