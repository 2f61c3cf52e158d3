"""Tries a model on a sharded cache beside its stock attention, before any user's text depends on it."""

import functools
import logging
import weakref
from typing import Any

import numpy as np
import torch

from ..errors import Error
from ..models.recognition import FUSED_TYPES
from . import attention, forward
from .cache import ShardedCache
from .cleanup import with_cleanup
from .compatibility import missing_kernels, unsupported
from .position_limit import position_limit
from .ranks import Ranks
from .recurrent_layers import State
from .traits import no_attention

log = logging.getLogger(__name__)
# These only attend, in ways that the tests compare with every supported version of transformers.
PLAIN_TYPES = (*FUSED_TYPES, "qwen2_moe", "gemma2", "gemma3_text", "gpt_oss", "gpt2")
CHUNK_ENDS = (7, 19, 40, 70, 71, 72, 73)  # The fourth chunk crosses a page, and single tokens follow.
# Rounding grows with the layers, while a lost state or a wrong mask changes the logits by far more.
BOUNDS = {torch.float32: 2e-3, torch.float16: 0.08, torch.bfloat16: 0.25}
_passed: "weakref.WeakSet[Any]" = weakref.WeakSet()


def needs_trial(model: Any, ranks: Ranks) -> bool:
    is_plain = model.config.get_text_config(decoder=True).model_type in PLAIN_TYPES
    return not is_plain and any(ranks.gather(model not in _passed))


def check_against_stock(cache: ShardedCache) -> None:
    """`cache` is empty, and has the model's own dtype."""
    model = cache.model
    limit = min(position_limit(model.config) or CHUNK_ENDS[-1], cache.traits.rope_switch or CHUNK_ENDS[-1])
    ends = [end for end in CHUNK_ENDS if end <= limit] or [limit]
    known = model.get_input_embeddings().num_embeddings
    # Control tokens lie at the ends of a vocabulary.
    ids = torch.tensor(
        np.random.default_rng(0).integers(known // 8, known // 2 + 1, (1, ends[-1])), device=model.device
    )
    try:
        found = torch.cat([_next_chunk(cache, part) for part in ids.tensor_split(ends[:-1], dim=1)])
    except Error:
        raise
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise unsupported(model.config, f"its code fails on a prompt in several chunks ({error!r})") from error
    expected = _in_one_pass(model, ids)
    # Medians ignore the odd token that rounding has routed to another expert. A lost state shows where chunks begin.
    errors = _row_errors(found, expected)
    groups = errors, errors[ends[:-1][:3]], errors[ends[3:-1]]
    worst = max(cache.ranks.gather(max(group.median().item() for group in groups if len(group))))
    if worst > BOUNDS.get(model.dtype, BOUNDS[torch.float32]):
        raise unsupported(
            model.config, f"on a trial prompt in chunks, its logits are {worst:.1%} from the stock model's"
        )
    if problem := cache.ranks.first_problem(_state_problem(cache, ids)):
        raise unsupported(model.config, problem)
    _passed.add(model)
    is_told = cache.traits.recurrence and model.device.type == "cuda" and not cache.ranks.rank
    if is_told and (packages := missing_kernels(model)):
        log.warning("the model's recurrent layers run in plain PyTorch, which is slow: install %s", ", ".join(packages))


def _state_problem(cache: ShardedCache, ids: Any) -> str | None:
    """In 16 bits, rounding can hide a misplaced state from the comparison of logits, but not from these checks."""
    first, second, later = ids[:, 0:2], ids[:, 2:4], ids[:, 4:6]

    def after(earlier: Any) -> Any:
        _without_attention(cache, earlier, 0, None)
        return _without_attention(cache, later, 2, cache.traits.recurrence.zeros(1))

    once, again, other = after(first), after(first), after(second)
    noise, change = (_row_errors(logits, once).item() for logits in (again, other))
    problem = None
    if change > max(10 * noise, 2 * torch.finfo(cache.model.dtype).eps, 1e-4):
        problem = "it keeps a state in its own modules, where no cache can reach it"
    for state in cache.traits.recurrence.spoilt_states():
        if not _without_attention(cache, later, 2, state).isnan().any():
            problem = "a chunk of several tokens ignores the recurrent state of the tokens before it"
    return problem


def _without_attention(cache: ShardedCache, ids: Any, length: int, state: State | None) -> Any:
    model, positions = cache.model, torch.arange(2, device=ids.device)[None] + length + cache.traits.first_position
    call = functools.partial(forward.last_logits, model, cache.stand_in(length, state), input_ids=ids)
    return attention.run_with(model, _passing_on_nan, lambda: call(position_ids=positions))


def _passing_on_nan(layer: int, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
    """Some states reach the logits only through attention."""
    return no_attention(layer, q, k, v, options) + sum((0 * x).sum() for x in (q, k, v) if x is not None)


def _next_chunk(cache: ShardedCache, ids: Any) -> Any:
    positions = torch.tensor(forward.positions_of(ids.cpu().numpy(), cache), device=ids.device)
    return forward.all_logits(cache.model, cache, input_ids=ids, position_ids=positions)


def _in_one_pass(model: Any, ids: Any) -> Any:
    """Only eager attention follows every setting of a model."""
    config = model.config.get_text_config(decoder=True)
    stock = config._attn_implementation

    def call() -> Any:
        config._attn_implementation = "eager"
        with torch.no_grad():
            return model(input_ids=ids, use_cache=False).logits[0]

    return with_cleanup(call, lambda: setattr(config, "_attn_implementation", stock))


def _row_errors(found: Any, expected: Any) -> Any:
    """Some models hide tokens with logits of minus infinity, or of the lowest number."""
    counts = expected.abs() < 1e4
    ours, theirs = (logits.float().where(counts, 0) for logits in (found, expected))
    spread = (theirs - theirs.mean(dim=1, keepdim=True)).norm(dim=1).clamp(min=1e-20)
    return ((ours - theirs).norm(dim=1) / spread).nan_to_num(float("inf"))
