"""Attention as separate score, softmax and value kernels. They are PyTorch's, so a GPU uses cuBLAS.

Arrays are head-major: q is [..., kv_heads, group, tokens, dim], and k and v are [..., kv_heads, keys, dim].
"""

from typing import Any

import torch

SLACK = 3  # It widens the error bound, because scores pass from kernel to kernel in the inputs' precision.


def weights(q: Any, k: Any, *, hidden: Any = None) -> Any:
    """`hidden` is a boolean [tokens, keys]. One array holds the scores and then the weights."""
    scores = ((q * q.shape[-1] ** -0.5).flatten(-3, -2) @ k.mT).unflatten(-2, q.shape[-3:-1])
    if hidden is not None:
        scores.masked_fill_(hidden, -torch.inf)
    return torch.softmax(scores, -1, out=scores)


def attention(q: Any, k: Any, v: Any, hidden: Any = None, splits: int = 1) -> Any:
    """`splits` cuts the value product along the keys, which in decode gives a GPU enough to do at once."""
    by_row = weights(q, k, hidden=hidden).flatten(-3, -2)
    if splits == 1:
        return (by_row @ v).reshape(q.shape)
    partial = by_row.unflatten(-1, (splits, -1)).transpose(-3, -2) @ v.unflatten(-2, (splits, -1))
    return partial.sum(-3).reshape(q.shape)


def attention_on_streams(q: Any, k: Any, v: Any, streams: list[Any], splits: int = 1) -> Any:
    """Runs each KV head on a CUDA stream of its own."""
    main, outs = torch.cuda.current_stream(), []
    for head, stream in enumerate(streams):
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            outs.append(attention(q[head], k[head], v[head], splits=splits))
    for stream in streams:
        main.wait_stream(stream)
    return torch.stack(outs)


def causal_mask(tokens: int, device: Any) -> Any:
    return torch.ones(tokens, tokens, dtype=torch.bool, device=device).triu_(1)
