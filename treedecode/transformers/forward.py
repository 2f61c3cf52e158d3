"""Calls a model with a sharded cache, either once or in chunks for a prefill."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..cache.footprint import CHUNK_TOKENS
from ..errors import InvalidRequest
from ..models.division import Division
from . import attention
from .by_rows import forward_by_rows, is_one_call
from .cache import ShardedCache
from .model_call import extend
from .padding import PADDING, UNKNOWN
from .room import CacheRoom
from .tensorless_cache import TensorlessCache
from .widening import widened

SCORED_LOGITS = 1 << 27  # This bounds a chunk that is scored, whose logits are float32.
PLAIN_INPUTS = ("inputs", "input_ids", "attention_mask", "position_ids", "labels", "logits_to_keep")


def depends_on_ids_only(inputs: dict[str, Any]) -> bool:
    """Returns whether the token ids alone determine the keys and values, so that their cache can be reused."""
    return all(name in PLAIN_INPUTS for name, value in inputs.items() if torch.is_tensor(value))


def visible_slots(mask: Any) -> np.ndarray | None:
    if mask is not None and getattr(mask, "ndim", None) != 2:
        raise InvalidRequest("with a sharded cache, attention_mask must be a [batch, tokens] mask of padding")
    return None if mask is None else mask.bool().cpu().numpy()


def mark_padding(ids: np.ndarray, visible: np.ndarray | None) -> np.ndarray:
    """Returns the token ids as the cache records them, with PADDING in the hidden slots."""
    fits = visible is not None and len(visible) == len(ids) and visible.shape[1] >= ids.shape[1]
    return (np.where(visible[:, -ids.shape[1] :], ids, PADDING) if visible is not None and fits else ids).astype("i4")


def positions_of(tokens: np.ndarray, cache: ShardedCache) -> np.ndarray:
    """Counts positions as `generate` does, which skips padding."""
    real, before = tokens != PADDING, cache.tokens
    earlier = (before != PADDING).sum(axis=1, keepdims=True) if len(before) == len(tokens) else 0
    return np.where(real, real.cumsum(axis=1) - 1 + earlier, 0) + cache.traits.first_position


@torch.compiler.disable
def sharded_forward(stock: Callable[..., Any], cache: ShardedCache, inputs: dict[str, Any]) -> Any:
    if cache.repeats_prompt:
        _drop_cached_prefix(inputs, cache)
    ids = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs.get("inputs_embeds")
    if ids is None:
        raise InvalidRequest("the model needs input_ids or inputs_embeds")
    visible = visible_slots(inputs.get("attention_mask"))
    shape = ids.shape[:2]
    tokens = mark_padding(ids.cpu().numpy() if depends_on_ids_only(inputs) else np.full(shape, UNKNOWN), visible)
    given, default = inputs.get("position_ids"), positions_of(tokens, cache)
    if cache.traits.runs_by_rows:
        given = torch.tensor(default, device=ids.device) if given is None else given
        inputs = inputs | {"position_ids": given, "attention_mask": None}
    positions = (
        cache.traits.first_position + cache.length + np.arange(shape[1]) if given is None else given.cpu().numpy()
    )
    tokens[(tokens != PADDING) & (positions != default).reshape(-1, *shape).any(axis=0)] = UNKNOWN
    if cache.traits.runs_by_rows and not is_one_call(cache, tokens):
        return forward_by_rows(stock, cache, inputs, tokens, visible)
    return extend(cache, tokens, visible, lambda: stock(**inputs, **{attention.cache_keyword(cache.model): cache}))


def _drop_cached_prefix(inputs: dict[str, Any], cache: ShardedCache) -> None:
    """Assisted generation passes the whole prompt in its first call, even if most of it is already cached."""
    cache.repeats_prompt, mask = False, inputs.get("attention_mask")
    if inputs["input_ids"].shape[1] > cache.length and (mask is None or mask.shape == inputs["input_ids"].shape):
        for name in ("input_ids", "position_ids"):
            if inputs.get(name) is not None:
                inputs[name] = inputs[name][:, cache.length :]


def last_logits(model: Any, cache: Any, **inputs: Any) -> Any:
    """Returns the last token's logits as [batch, vocabulary], without computing those of the other tokens."""
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = 1
    return _logits(model, cache, inputs)[:, -1]


def _logits(model: Any, cache: Any, inputs: dict[str, Any]) -> Any:
    is_ours = isinstance(cache, TensorlessCache)  # With any other cache, the stock model is wanted as it is.
    with torch.no_grad(), widened(model, is_ours * inputs["input_ids"].numel(), is_ours and any(cache.is_linear)):
        return model(**inputs, use_cache=True, **{attention.cache_keyword(model): cache}).logits


def _division(cache: ShardedCache, chunk: np.ndarray) -> Division | None:
    """Returns what divides this chunk's tokens among the copies of the weights, if that pays."""
    division = getattr(cache.model, "division", None)
    can_divide = division and len(chunk) == 1 and not cache.traits.runs_by_rows
    return division if division and can_divide and division.suits(chunk.shape[1]) else None


def _on_own_span(cache: ShardedCache, chunk: np.ndarray, call: Callable[..., Any]) -> Any:
    """Caches the chunk. To the model, this copy's span is a chunk that follows the spans before it."""
    model, count = cache.model, chunk.shape[1]
    own = model.division.own(count)
    stand_in = cache.stand_in(cache.length + own.start)
    ids = torch.tensor(chunk[:, own], dtype=torch.long, device=model.device)
    positions = torch.tensor(positions_of(chunk, cache)[:, own], device=model.device)
    attend = functools.partial(model.division.attend, cache.sequences[0], count)
    return extend(cache, chunk, None, lambda: call(model, stand_in, input_ids=ids, position_ids=positions), attend)


def prefill(
    cache: ShardedCache, tokens: np.ndarray, chunk_tokens: int = CHUNK_TOKENS, stops: set[int] | None = None
) -> Iterator[Any]:
    """Runs the model on the part of `tokens` that is not cached yet, and yields each chunk's last logits.

    If `stops` are given, chunks end there, and the rows get marks at those slots and at intervals.
    """
    room = CacheRoom(cache)
    if stops and cache.length in stops:
        room.mark_rows(is_stop=True)
    while cache.length < tokens.shape[1]:
        stop = cache.resuming.chunk_end(cache.length, cache.length + chunk_tokens, tokens.shape[1], stops or set())
        logits = prefill_chunk(cache, tokens[:, :stop])
        if stops:
            room.mark_rows(is_stop=stop in stops)
        yield logits


def prefill_chunk(cache: ShardedCache, tokens: np.ndarray) -> Any:
    """Caches the rest of `tokens` in one call, and returns the last logits."""
    chunk, padded = tokens[:, cache.length :], (tokens == PADDING).any()
    if not padded and (division := _division(cache, chunk)):
        return division.gather(_on_own_span(cache, chunk, last_logits), division.copies)[-1:]
    inputs = {"input_ids": chunk.clip(min=0).astype(np.int64), "position_ids": positions_of(chunk, cache)}
    if padded:
        inputs["attention_mask"] = tokens != PADDING
    on_device = {name: torch.tensor(array, device=cache.model.device) for name, array in inputs.items()}
    return last_logits(cache.model, cache, **on_device)


def all_logits(model: Any, cache: Any, **inputs: Any) -> Any:
    """Returns the logits of the only row, as [tokens, vocabulary]."""
    return _logits(model, cache, inputs)[0]


def score_chunk(cache: ShardedCache, tokens: np.ndarray, chunk_tokens: int, top: int = 0) -> Any:
    """Caches the next chunk of all but the last token, and returns `logprob_rows` for the token after each."""
    model, start = cache.model, cache.length
    most = min(chunk_tokens, _most_scored(model))
    stop = cache.resuming.chunk_end(start, start + most, len(tokens) - 1, set())
    chunk, ids = tokens[None, start:stop], torch.tensor(tokens[start : stop + 1], dtype=torch.long, device=model.device)
    if stop - start > most and "logits_to_keep" in inspect.signature(model.forward).parameters:
        return _score_past_the_switch(cache, tokens[: stop + 1], start, top)
    if division := _division(cache, chunk):
        logits = _on_own_span(cache, chunk, all_logits)
        return division.gather(logprob_rows(logits, ids[1:][division.own(stop - start)], top), stop - start)
    return logprob_rows(all_logits(model, cache, input_ids=ids[None, :-1]), ids[1:], top)


def _most_scored(model: Any) -> int:
    return SCORED_LOGITS // model.config.get_text_config().vocab_size + 1


def _score_past_the_switch(cache: ShardedCache, tokens: np.ndarray, start: int, top: int) -> Any:
    """The first chunk of a long text must pass the switch of its RoPE. It runs once for each slice of its logits."""
    ids, rows = torch.tensor(tokens, dtype=torch.long, device=cache.model.device), []
    for wanted in torch.arange(start, len(ids) - 1, device=ids.device).split(_most_scored(cache.model)):
        cache.truncate(0)
        logits = all_logits(cache.model, cache, input_ids=ids[None, :-1], logits_to_keep=wanted)
        rows.append(logprob_rows(logits, ids[wanted + 1], top))
    return torch.cat(rows)


def logprob_rows(logits: Any, tokens: Any, top: int) -> Any:
    """Each float32 row has its token's log-probability, then the `top` largest ones, and then their token ids."""
    logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
    values, ids = logprobs.topk(min(top, logits.shape[1]))
    return torch.cat([logprobs.gather(1, tokens[:, None]), values, ids.float()], dim=1)
