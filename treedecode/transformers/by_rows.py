"""Calls a model on one row at a time, without its padding, and joins the results as if it had been one call.

Padding would enter a recurrent state, and would shift a chunk of attention or the switch of `longrope`.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..errors import InvalidRequest
from .attention import cache_keyword
from .cache import ShardedCache
from .model_call import begin_call, extend
from .padding import PADDING, UNKNOWN


def is_one_call(cache: ShardedCache, tokens: np.ndarray) -> bool:
    """Whether the model can take these tokens as they are, given their positions and no mask."""
    traits, start, stop = cache.traits, cache.length, cache.length + tokens.shape[1]
    if PADDING in tokens:
        return False
    if not traits.reads_positions:
        return True
    crosses = (start and traits.crosses_switch(start, stop)) or len(_edges(start, stop, traits.chunk)) > 2
    return len(tokens) == 1 and PADDING not in cache.tokens and not crosses


def _edges(start: int, stop: int, chunk: int | None) -> list[int]:
    return [start, *(range(start + chunk - start % chunk, stop, chunk) if chunk else ()), stop]


def forward_by_rows(
    stock: Callable[..., Any], cache: ShardedCache, inputs: dict[str, Any], tokens: np.ndarray, visible: Any
) -> Any:
    """`inputs` have `position_ids`, and no mask."""
    all_tokens, model, slots = begin_call(cache, tokens, visible)[0], cache.model, tokens.shape[1]
    labels, keep = inputs.pop("labels", None), inputs.get("logits_to_keep", 0)
    wants_tuple = inputs.pop("return_dict", None) is False
    wanted = np.arange(slots)[slice(-keep, None) if isinstance(keep, int) else keep.cpu().numpy()]
    pieces = []
    with cache.growing_rows(all_tokens):
        for row, (seq, before) in enumerate(zip(cache.sequences, cache.stored_rows(cache.tokens), strict=True)):
            own, columns = cache.holding(seq, before), np.flatnonzero(tokens[row] != PADDING)
            edges = np.array(_edges(len(before), len(before) + len(columns), cache.traits.chunk)) - len(before)
            for part in (columns[start:stop] for start, stop in itertools.pairwise(edges) if start < stop):
                given = {name: _part_of(name, value, tokens.shape, row, part) for name, value in inputs.items()}
                if "logits_to_keep" in given:
                    given["logits_to_keep"] = max(int((part >= wanted.min(initial=slots)).sum()), 1)
                pieces.append((row, part, _call(stock, own, given, tokens[row, part])))
    if not pieces:
        raise InvalidRequest("attention_mask hides every new token")
    output = _join(pieces, cache, tokens.shape, wanted)
    if labels is not None:
        loss = model.loss_function(output["logits"], labels, vocab_size=output["logits"].shape[-1])
        output = type(output)(**output, loss=loss)
    return output.to_tuple() if wants_tuple else output


def _part_of(name: str, value: Any, shape: tuple[int, ...], row: int, columns: np.ndarray) -> Any:
    if not torch.is_tensor(value) or name == "logits_to_keep":
        return value
    if name == "position_ids":  # Some models have several axes of positions, which come first.
        return value.expand(*value.shape[:-2], *shape)[..., row : row + 1, columns]
    if tuple(value.shape[:2]) != shape:
        raise InvalidRequest(f"this model cannot take {name} together with padding, or across a chunk of its attention")
    return value[row : row + 1, columns]


def _call(stock: Callable[..., Any], own: ShardedCache, given: dict[str, Any], tokens: np.ndarray) -> Any:
    if own.length and own.traits.crosses_switch(own.length, own.length + len(tokens)):
        given, tokens = _from_the_start(own, given, tokens)
    return extend(own, tokens[None], None, lambda: stock(**given, **{cache_keyword(own.model): own}, return_dict=True))


def _from_the_start(own: ShardedCache, given: dict[str, Any], tokens: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
    """A text that has become a long one needs all its keys again, rotated by the long frequencies."""
    whole, device = np.concatenate([own.tokens[0], tokens]), own.model.device
    if UNKNOWN in whole:
        raise InvalidRequest(
            f"this model's RoPE changes beyond {own.traits.rope_switch} tokens, and the cached keys can be made again "
            "only from token ids at their usual positions: pass the whole text in one call"
        )
    own.truncate(0)
    ids = torch.tensor(whole[None], dtype=torch.long, device=device)
    return given | {"input_ids": ids, "position_ids": torch.arange(len(whole), device=device)[None]}, whole


def _join(pieces: list[Any], cache: ShardedCache, shape: tuple[int, ...], wanted: np.ndarray) -> Any:
    """The slots of padding are left as zeros."""
    first, fields = pieces[0][2], dict[str, Any]()

    def scatter(get: Callable[[Any], Any], columns: np.ndarray) -> Any:
        like = get(first)
        joined = like.new_zeros((*like.shape[:-3], shape[0], len(columns), like.shape[-1]))
        for row, part, output in pieces:
            places = np.flatnonzero(np.isin(columns, part))
            joined[..., row, places, :] = get(output)[..., 0, np.searchsorted(part, columns[places]) - len(part), :]
        return joined

    for name, value in first.items():
        if isinstance(value, ShardedCache):
            fields[name] = cache
        elif name == "logits":
            fields[name] = scatter(lambda output: output["logits"], wanted)
        elif name == "hidden_states":
            getters = (lambda output, layer=layer: output["hidden_states"][layer] for layer in range(len(value)))
            fields[name] = tuple(scatter(get, np.arange(shape[1])) for get in getters)
        elif name != "rope_deltas":
            raise InvalidRequest(f"this model cannot give {name} with padding, or across a chunk of its attention")
    return type(first)(**fields)
