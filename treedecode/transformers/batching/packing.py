"""Prefills several short prompts in one call of the model, with their tokens end to end in one row."""

import inspect
from typing import Any

import numpy as np
import torch

from ...engine.engine import Engine, rank_of
from ...engine.planned_step import PlannedStep
from .. import attention, forward
from ..cache import ShardedCache
from ..traits import dry_run
from .copies import upload
from .generation import Generation

MOST_DIFFERENCE = 0.02  # Experts may round a token otherwise when its neighbour takes another route.


def can_pack(cache: ShardedCache) -> bool:
    """Whether a token's queries and keys depend on neither the token before it in the row, nor that one's position."""
    model, traits = cache.model, cache.traits
    if (
        traits.runs_by_rows
        or cache.resuming.uses_marks
        or "logits_to_keep" not in inspect.signature(model.forward).parameters
    ):
        return False

    def second_token(first_id: int, first_position: int) -> list[Any]:
        ids, positions = torch.tensor([[[first_id, 1]], [[first_position, 2]]], device=model.device)
        calls = dry_run(model, ids, positions + traits.first_position, cache.stand_in(0))
        return [tensor[:, 1].float() for call in calls for tensor in (call.q, call.k)]

    pairs = zip(second_token(2, 1), second_token(3, 5), strict=True)
    return all((a - b).norm() <= MOST_DIFFERENCE * a.norm() for a, b in pairs)


def prefill_packed(cache: ShardedCache, engine: Engine, batch: list[Generation]) -> Any:
    """Caches all but the last token of each prompt, and returns a row of logits for each."""
    model, counts = cache.model, [each.unprefilled for each in batch]
    step = PlannedStep(rank_of(engine), cache.sequences[0], counts, all_heads=True)
    ids = np.concatenate([each.tokens()[each.cached : -1] for each in batch])
    positions = (
        np.concatenate([np.arange(each.cached, each.length - 1) for each in batch]) + cache.traits.first_position
    )
    arrays = {"input_ids": ids[None], "position_ids": positions[None], "logits_to_keep": np.cumsum(counts) - 1}
    inputs = {name: upload(array.astype(np.int64), model.device) for name, array in arrays.items()}

    def attend(layer: int, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
        return step.run(q[0], k[0], None if v is None else v[0], layer, **options)[None]

    with step.plan([each.seq for each in batch]):
        return attention.run_with(model, attend, lambda: forward.all_logits(model, cache.stand_in(0), **inputs))
