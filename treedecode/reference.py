"""Attention in float64, written as plainly as possible. Tests, benchmarks and the demo check against it."""

from collections.abc import Iterator
from typing import Any

import numpy as np


def attention(q: Any, k: Any, v: Any, **options: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the output [tokens, q_heads, value_dim] and the natural log of the denominator [tokens, q_heads]."""
    out, lse = np.zeros((*q.shape[:2], v.shape[2])), np.zeros(q.shape[:2])
    group = q.shape[1] // k.shape[1]
    for head, (head_weights, visible, lse[:, head]) in enumerate(_softmax_by_head(q, k, **options)):
        if head % group == 0:
            values = v[:, head // group].astype(np.float64)
            finite = np.isfinite(values)
            values[~finite] = 0
        out[:, head] = head_weights @ values
        if not finite.all():  # Zero times inf is NaN, so such values were zeroed. Mark the rows that see them.
            out[:, head][visible.astype(np.float32) @ ~finite > 0] = np.nan
    return out, lse


def weights(q: Any, k: Any, **options: Any) -> np.ndarray:
    """Returns the softmax weights as [tokens, q_heads, length]."""
    return np.stack([head_weights for head_weights, _, _ in _softmax_by_head(q, k, **options)], axis=1)


def _softmax_by_head(
    q: Any,
    k: Any,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi: Any = None,
    sinks: Any = None,
    mask: Any = None,
    depths: Any = None,
    blocks: tuple[int, Any] | None = None,
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields each head's weights, which keys each of its queries sees, and its log-sum-exp."""
    (tokens, q_heads, head_dim), length, group = q.shape, len(k), q.shape[1] // k.shape[1]
    query_at, key_at = np.arange(length - tokens, length)[:, None], np.arange(length)
    visible = key_at <= query_at if causal else np.ones((tokens, length), bool)
    if blocks is not None:
        visible &= np.asarray(blocks[1])[np.arange(tokens)[:, None] // blocks[0], key_at // blocks[0]]
    if depths is not None:
        query_at = length - tokens + np.asarray(depths)[:, None]
        key_at[max(length - tokens, 0) :] = query_at[max(tokens - length, 0) :, 0]
    if window is not None:
        visible &= key_at > query_at - window

    for head in range(q_heads):
        if head % group == 0:
            keys = k[:, head // group].astype(np.float64)
        bias = np.zeros((tokens, length)) if alibi is None else -float(alibi[head]) * abs(query_at - key_at)
        if mask is not None:
            own = np.asarray(mask)[head] if np.ndim(mask) == 3 else np.asarray(mask)
            bias[:, length - own.shape[1] :] += np.where(own, 0, -np.inf) if own.dtype == bool else own
        seen = visible & (bias != -np.inf)
        sink = np.full((tokens, 1), -np.inf if sinks is None else float(sinks[head]))
        with np.errstate(divide="ignore", invalid="ignore"):  # A row may see no key, or one that is not finite.
            scores = (head_dim**-0.5 if scale is None else scale) * q[:, head].astype(np.float64) @ keys.T
            if softcap is not None:
                scores = softcap * np.tanh(scores / softcap)
            scores = np.hstack([np.where(seen, scores + bias, -np.inf), sink])
            largest = scores.max(axis=1, keepdims=True, initial=np.finfo(np.float64).min)
            terms = np.exp(scores - largest)
            denominator = terms.sum(axis=1, keepdims=True)
            lse = (largest + np.log(denominator))[:, 0]
        yield np.where(scores == -np.inf, 0, terms / np.where(denominator == 0, 1, denominator))[:, :-1], seen, lse


def row_errors(result: Any, expected: np.ndarray) -> np.ndarray:
    """The relative L2 error of each row along the last axis, which is usually one token's output for one head.

    A row of a few numbers can cancel to almost zero, and its rounding error does not shrink with it. So no row's norm
    counts as less than the root mean square of all rows' norms, divided by the row's width.
    """
    differences = np.linalg.norm(np.asarray(result).astype(np.float64) - expected, axis=-1)
    norms = np.linalg.norm(expected, axis=-1)
    floor = np.sqrt(np.mean(norms**2)) / expected.shape[-1] if expected.any() else 1.0
    return differences / np.maximum(norms, floor)


def relative_error(result: Any, expected: np.ndarray) -> float:
    """Returns the worst row's error, or the whole result's if larger. A NaN gives NaN, which fails every bound."""
    whole = float(row_errors(np.ravel(result), expected.ravel()))
    return float(np.max(row_errors(result, expected), initial=whole))


# The largest `relative_error` allowed. If the cache's and the result's dtypes differ, the looser bound applies.
ERROR_BOUNDS = {"float64": 1e-4, "float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2, "int8": 1e-2, "float8_e4m3": 1e-2}
