"""Attention in float64, as plainly as it can be written: the oracle for tests, benchmarks and the demo."""

from collections.abc import Iterator
from typing import Any

import numpy as np


def attention(q: Any, k: Any, v: Any, **options: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the output [tokens, q_heads, value_dim] and the natural log of the denominator [tokens, q_heads]."""
    out, lse = np.zeros((*q.shape[:2], v.shape[2])), np.zeros(q.shape[:2])
    group = q.shape[1] // k.shape[1]
    for head, (head_weights, lse[:, head]) in enumerate(_softmax_by_head(q, k, **options)):
        if head % group == 0:
            values = v[:, head // group].astype(np.float64)
        out[:, head] = head_weights @ values
    return out, lse


def weights(q: Any, k: Any, **options: Any) -> np.ndarray:
    """[tokens, q_heads, length]."""
    return np.stack([head_weights for head_weights, _ in _softmax_by_head(q, k, **options)], axis=1)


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
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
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
        scores = (head_dim**-0.5 if scale is None else scale) * q[:, head].astype(np.float64) @ keys.T
        if softcap is not None:
            scores = softcap * np.tanh(scores / softcap)
        if alibi is not None:
            scores -= float(alibi[head]) * abs(query_at - key_at)
        if mask is not None:
            own = np.asarray(mask)[head] if np.ndim(mask) == 3 else np.asarray(mask)
            scores[:, length - own.shape[1] :] += np.where(own, 0, -np.inf) if own.dtype == bool else own
        sink = np.full((tokens, 1), -np.inf if sinks is None else float(sinks[head]))
        scores = np.hstack([np.where(visible, scores, -np.inf), sink])
        largest = scores.max(axis=1, keepdims=True, initial=np.finfo(np.float64).min)
        terms = np.exp(scores - largest)
        denominator = terms.sum(axis=1, keepdims=True)
        with np.errstate(divide="ignore"):
            lse = (largest + np.log(denominator))[:, 0]
        yield terms[:, :-1] / np.where(denominator == 0, 1, denominator), lse


def relative_error(result: Any, expected: np.ndarray) -> float:
    """Relative L2 error over a whole result. NaN in the result gives NaN, which is below no bound."""
    difference = float(np.linalg.norm(np.asarray(result).astype(np.float64) - expected))
    return difference / (float(np.linalg.norm(expected)) or 1.0)


# What "exact" promises, by the looser of the cache's and the result's dtype.
ERROR_BOUNDS = {"float64": 1e-4, "float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2, "int8": 1e-2, "float8_e4m3": 1e-2}
