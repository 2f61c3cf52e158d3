"""Attention in float64, as plainly as it can be written: the oracle for tests, benchmarks and the demo."""

from typing import Any

import numpy as np


def attention(
    q: Any, k: Any, v: Any, *, scale: float | None = None, causal: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the output [tokens, q_heads, value_dim] and the natural log of the denominator [tokens, q_heads]."""
    (tokens, q_heads, head_dim), (length, kv_heads, value_dim) = q.shape, v.shape
    scale = head_dim**-0.5 if scale is None else scale
    group = q_heads // kv_heads
    positions = np.arange(length - tokens, length) if causal else np.full(tokens, length)
    visible = np.arange(length) <= positions[:, None]
    out, lse = np.zeros((tokens, q_heads, value_dim)), np.zeros((tokens, q_heads))
    for kv_head in range(kv_heads):
        keys, values = k[:, kv_head].astype(np.float64), v[:, kv_head].astype(np.float64)
        for head in range(kv_head * group, (kv_head + 1) * group):
            scores = np.where(visible, scale * q[:, head].astype(np.float64) @ keys.T, -np.inf)
            largest = scores.max(axis=1, keepdims=True, initial=np.finfo(np.float64).min)
            weights = np.exp(scores - largest)
            denominator = weights.sum(axis=1, keepdims=True)
            out[:, head] = weights @ values / np.where(denominator == 0, 1, denominator)
            with np.errstate(divide="ignore"):
                lse[:, head] = (largest + np.log(denominator))[:, 0]
    return out, lse


def relative_error(result: Any, expected: np.ndarray) -> float:
    """Relative L2 error over a whole result. NaN in the result gives NaN, which is below no bound."""
    difference = float(np.linalg.norm(np.asarray(result).astype(np.float64) - expected))
    return difference / (float(np.linalg.norm(expected)) or 1.0)


# What "exact" promises, by the looser of the cache's and the result's dtype.
ERROR_BOUNDS = {"float64": 1e-4, "float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2, "int8": 1e-2, "float8_e4m3": 1e-2}
