"""Compares the fused step with the model's own modules, before it takes their place."""

import functools
import logging
import statistics
from collections.abc import Callable
from typing import Any

import torch

from ..engine.engine import Engine, rank_of
from ..models.fused import dtype_code
from ..models.fused_cpu import CpuStep
from ..models.recognition import why_not_fused
from . import attention, forward
from .ranks import Ranks
from .recurrent_layers import new_layers
from .tensorless_cache import FixedLengthCache

log = logging.getLogger(__name__)
TRIALS = ((1, 7), (2, 300), (3, 1001))  # Each is a token and its position.
# Rounding differs between the two and grows with the layers, while a wrong formula is wrong by far more.
BOUNDS = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.15}


def fused_model(model: Any, engine: Engine, tokens: int) -> Callable[[Any, Any, attention.Attend], Any] | None:
    """Returns a function of the token ids, their positions and the attention, or None on all ranks.

    It gives the attention arrays of [tokens, heads, dim]. On a GPU it takes so many tokens, and on a CPU any number.
    """
    ranks = Ranks(engine)
    if reason := ranks.first_problem(why_not_fused(model)):
        log.info("decoding without the fused step: %s", reason)
        return None
    fused = _new_step(model, engine, tokens)
    options: dict[int, dict[str, Any]] = {}

    def step(ids: Any, positions: Any, attend: attention.Attend) -> Any:
        return fused(ids, positions, lambda layer, q, k, v: attend(layer, q, k, v, options[layer]))

    def stock(ids: Any, positions: Any, attend: attention.Attend) -> Any:
        cache = FixedLengthCache(new_layers(model.config), 1)
        call = functools.partial(forward.last_logits, model, cache, input_ids=ids, position_ids=positions)
        return attention.run_with(model, attend, call)

    errors = []
    for trial in TRIALS:
        inputs = [torch.full((tokens, 1), number, device=model.device) for number in trial]
        expected, found = (_intermediates(call, inputs, options) for call in (stock, step))
        differences = [(a - b).norm() / a.norm().clamp(min=1e-30) for a, b in zip(expected, found, strict=True)]
        errors.append(torch.stack(differences).nan_to_num(float("inf")).max().item())
    # The median ignores the odd token that rounding has routed to another expert.
    if not (error := max(ranks.gather(statistics.median(errors)))) < BOUNDS[model.dtype]:
        log.warning("decoding without the fused step, which differs from the model's own by %.1e", error)
        return None
    return step


def _new_step(model: Any, engine: Engine, tokens: int) -> Callable[..., Any]:
    if engine.device == "cpu":
        backend: Any = rank_of(engine).backend
        return CpuStep(model, backend.instruction_set, backend.threads)
    from ..kernels.cuda.product import model_kernels  # These three import CuPy.
    from ..models.fused_batch import GpuBatchStep
    from ..models.fused_gpu import GpuStep

    most_tokens = model_kernels(model.device.index).most_tokens(dtype_code(model))
    return (GpuStep if tokens <= most_tokens else GpuBatchStep)(model, tokens)


def _intermediates(step: Callable[..., Any], inputs: list[Any], options: dict[int, dict[str, Any]]) -> list[Any]:
    """Returns each layer's q, k and v, and the logits. Attention is that of a first token, which is its value."""
    seen: list[Any] = []

    def attend(layer: int, q: Any, k: Any, v: Any, given: dict[str, Any]) -> Any:
        options[layer] = given
        seen.extend(x.to(torch.float32, copy=True).flatten() for x in (q, k, v))
        return v.repeat_interleave(q.shape[-2] // v.shape[-2], dim=-2)

    with torch.no_grad():
        logits = step(*inputs, attend)
    return [*seen, logits.float()]
