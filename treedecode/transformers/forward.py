"""Calls a model with a sharded cache, either once or in chunks for a prefill."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..errors import InvalidRequest
from . import attention
from .cache import PADDING, UNKNOWN, ShardedCache

CHUNK_TOKENS = 4096
PLAIN_INPUTS = ("inputs", "input_ids", "attention_mask", "position_ids", "labels", "logits_to_keep")


def depends_on_ids_only(inputs: dict[str, Any]) -> bool:
    """Tells whether the keys and values follow from the token ids alone."""
    return all(name in PLAIN_INPUTS for name, value in inputs.items() if torch.is_tensor(value))


def visible_slots(mask: Any) -> np.ndarray | None:
    if mask is not None and getattr(mask, "ndim", None) != 2:
        raise InvalidRequest("with a sharded cache, attention_mask must be a [batch, tokens] mask of padding")
    return None if mask is None else mask.bool().cpu().numpy()


def mark_padding(ids: np.ndarray, visible: np.ndarray | None) -> np.ndarray:
    """Returns the token ids as the cache records them, with PADDING in the hidden slots."""
    fits = visible is not None and len(visible) == len(ids) and visible.shape[1] >= ids.shape[1]
    return (np.where(visible[:, -ids.shape[1] :], ids, PADDING) if visible is not None and fits else ids).astype("i4")


def positions_of(tokens: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Counts positions as `generate` does, which skips padding."""
    real = tokens != PADDING
    earlier = (before != PADDING).sum(axis=1, keepdims=True) if len(before) == len(tokens) else 0
    return np.where(real, real.cumsum(axis=1) - 1 + earlier, 0)


@torch.compiler.disable
def sharded_forward(stock: Callable[..., Any], cache: ShardedCache, inputs: dict[str, Any]) -> Any:
    if cache.repeats_prompt:
        _leave_out_cached(inputs, cache)
    ids = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs.get("inputs_embeds")
    if ids is None:
        raise InvalidRequest("the model needs input_ids or inputs_embeds")
    visible = visible_slots(inputs.get("attention_mask"))
    shape = ids.shape[:2]
    tokens = mark_padding(ids.cpu().numpy() if depends_on_ids_only(inputs) else np.full(shape, UNKNOWN), visible)
    given, usual = inputs.get("position_ids"), positions_of(tokens, cache.tokens)
    positions = cache.length + np.arange(shape[1]) if given is None else given.cpu().numpy()
    tokens[(tokens != PADDING) & (positions.ndim > 2 or positions != usual)] = UNKNOWN
    return cache.extend(tokens, visible, lambda: stock(**inputs, **{attention.cache_keyword(cache.model): cache}))


def _leave_out_cached(inputs: dict[str, Any], cache: ShardedCache) -> None:
    """Assisted generation begins with the whole prompt, whatever is cached."""
    cache.repeats_prompt, mask = False, inputs.get("attention_mask")
    if inputs["input_ids"].shape[1] > cache.length and (mask is None or mask.shape == inputs["input_ids"].shape):
        for name in ("input_ids", "position_ids"):
            if inputs.get(name) is not None:
                inputs[name] = inputs[name][:, cache.length :]


def last_logits(model: Any, cache: Any, **inputs: Any) -> Any:
    """Returns the last token's logits as [batch, vocabulary], without computing those of the other tokens."""
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = 1
    with torch.no_grad():
        return model(**inputs, use_cache=True, **{attention.cache_keyword(model): cache}).logits[:, -1]


def prefill(cache: ShardedCache, tokens: np.ndarray, chunk_tokens: int = CHUNK_TOKENS) -> Iterator[Any]:
    """Runs the model on those of `tokens` that follow the cached ones, and yields each chunk's last logits."""
    padded = (tokens == PADDING).any()
    while cache.length < tokens.shape[1]:
        stop = cache.length + chunk_tokens
        chunk = tokens[:, cache.length : stop]
        inputs = {"input_ids": chunk.clip(min=0).astype(np.int64), "position_ids": positions_of(chunk, cache.tokens)}
        if padded:
            inputs["attention_mask"] = tokens[:, :stop] != PADDING
        on_device = {name: torch.tensor(array, device=cache.model.device) for name, array in inputs.items()}
        yield last_logits(cache.model, cache, **on_device)
