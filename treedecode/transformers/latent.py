"""Latent attention, as in DeepSeek. All heads attend to the cached latent, with its projections moved to q and out."""

from collections.abc import Callable
from typing import Any

import torch

from ..kernels.abi import MAX_LATENT_DIMS


def is_latent(module: Any, stored: tuple[Any, Any]) -> bool:
    """`stored` is what the module has given the cache. That would be the latent and the shared rotary key."""
    (_, heads, _, rank), rotary = stored[0].shape, stored[1].shape[3]
    fits = rank + rotary <= MAX_LATENT_DIMS[0] and rank <= MAX_LATENT_DIMS[1]
    return fits and heads == 1 and getattr(getattr(module, "kv_b_proj", None), "in_features", None) == rank


def attend_in_latent(module: Any, q: Any, stored: tuple[Any, Any], attend: Callable[[Any, Any], Any]) -> Any:
    """`q` and the result are [batch, tokens, heads, dim]. `attend` takes the queries and the keys."""
    rank, plain_dims = stored[0].shape[3], q.shape[3] - stored[1].shape[3]
    matrix = _matrix_of(module.kv_b_proj, rank, q).unflatten(0, (q.shape[2], -1))
    absorbed = torch.einsum("bthd,hdr->bthr", q[..., :plain_dims], matrix[:, :plain_dims])
    out = attend(torch.cat([absorbed, q[..., plain_dims:]], dim=3), torch.cat(stored, dim=3).transpose(1, 2))
    return torch.einsum("bthr,hdr->bthd", out[..., :rank], matrix[:, plain_dims:]).contiguous()


def _matrix_of(projection: Any, rank: int, like: Any) -> Any:
    """An adapter, a hook or a quantised layer is more than its weight, so it is applied to the identity."""
    is_changed = projection._forward_hooks or projection._forward_pre_hooks or "forward" in vars(projection)
    if type(projection) is torch.nn.Linear and type(projection.weight) is torch.nn.Parameter and not is_changed:
        return projection.weight
    return projection(torch.eye(rank, dtype=like.dtype, device=like.device)).T
