"""Recomputes a stored sequence's first keys and values, to catch changes that `identity` misses, such as a hook."""

from typing import Any

import numpy as np
import torch

from .. import reference
from ..api import marks
from ..api.sequence import Sequence
from . import attention
from .cache import ShardedCache
from .forward import last_logits

TOKENS = 16


def why_not_batched(cache: ShardedCache, fork: Sequence, tokens: np.ndarray) -> str | None:
    """A stored sequence can join a batch if it has the cache's geometry and passes the check. This is collective."""
    if fork._geometry != cache.sequences[0]._geometry:
        return cache.ranks.first_problem("has whole windows or expanded keys, as an earlier release stored them")
    return cache.ranks.first_problem(spot_check(cache, fork, tokens))


def spot_check(cache: ShardedCache, fork: Sequence, tokens: np.ndarray) -> str | None:
    """It takes no room in the cache, which may well be full."""
    model, traits, errors = cache.model, cache.traits, [0.0]
    count = min(fork.length(), TOKENS, traits.chunk or TOKENS)
    has_dropped = fork.retain and marks.points(fork)[-1].reach
    positions = [traits.first_position + index for index in range(count)]
    if traits.crosses_switch(count, fork.length()):  # One far token makes the model rotate all as a long text.
        positions.append(traits.rope_switch or 0)

    def compare(layer: int, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
        arrays = _on_host(k[0]), _on_host(k[0, ..., : fork._shapes[layer].value_dim] if v is None else v[0])
        if not (has_dropped and fork.retain and fork.retain[layer]):
            for computed, stored in zip(arrays, fork.read(layer, 0, count), strict=True):
                errors.append(_distance(computed[:count], stored.astype("f4")))
                computed[:count] = stored  # So rounding does not add up over the layers.
        options = {name: _on_host(value) if torch.is_tensor(value) else value for name, value in options.items()}
        return torch.from_numpy(reference.attention(_on_host(q[0]), *arrays, **options)[0]).to(q)[None].contiguous()

    ids = torch.tensor(np.resize(tokens[:count], (1, len(positions))), dtype=torch.long, device=model.device)
    inputs = {"input_ids": ids, "position_ids": torch.tensor([positions], device=model.device)}
    attention.run_with(model, compare, lambda: last_logits(model, traits.stand_in(0, fork.values_in_keys), **inputs))
    # Another device or chunk size rounds differently, and TF32 does so even in float32.
    bound = 0.02 if (model.dtype, fork.dtype) == (torch.float32, "float32") else 0.25
    problem = f"holds keys and values that are {max(errors):.0%} from those that this model computes"
    return problem if max(errors) > bound else None


def _on_host(tensor: Any) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()


def _distance(computed: np.ndarray, stored: np.ndarray) -> float:
    """The median ignores the odd token that rounding has routed to another expert."""
    change, size = (np.linalg.norm(rows.reshape(len(rows), -1), axis=1) for rows in (computed - stored, stored))
    return float(np.median(change / np.maximum(size, 1e-20)))
