"""Runs the model for one token, in a CUDA graph or as the fused step where it can, and else as an ordinary call."""

import logging
from typing import Any

import torch

from ..engine.engine import Engine, rank_of
from . import forward
from .batch_step import BatchStep, common_device
from .cache import ShardedCache
from .fused_check import fused_model
from .padding import UNKNOWN

log = logging.getLogger(__name__)


def captured_state(cache: ShardedCache) -> list[Any]:
    """A graph holds the addresses of the weights, and only the code that ran during its capture."""
    state: list[Any] = [cache.model_identity, cache.geometry]
    for module in cache.model.modules():
        tensors = (*module._parameters.values(), *module._buffers.values())
        state += [id(module), *module._forward_hooks, *module._forward_pre_hooks]
        state += [tensor.data_ptr() for tensor in tensors if tensor is not None]
    return state


class EagerStep:
    """This works with any store."""

    def __init__(self, cache: ShardedCache) -> None:
        self.cache, self._made_for = cache, captured_state(cache)

    def is_current(self) -> bool:
        return not any(self.cache.ranks.gather(self._made_for != captured_state(self.cache)))

    def __call__(self, token: int) -> Any:
        """Caches the token and returns the logits [1, vocabulary] of the next."""
        model = self.cache.model
        return forward.last_logits(model, self.cache, input_ids=torch.tensor([[token]], device=model.device))


class EngineStep(EagerStep):
    """An engine plans all layers at once, and the host's work does not grow with the context."""

    def __init__(self, cache: ShardedCache, step: BatchStep) -> None:
        super().__init__(cache)
        self._step = step

    def __call__(self, token: int) -> Any:
        """With a graph, each call overwrites the logits of the one before."""
        if self.cache.traits.crosses_switch(self.cache.length, self.cache.length + 1):
            return super().__call__(token)
        self._step.inputs[0].fill_(token)
        return self._run(token)

    def _run(self, recorded: int) -> Any:
        self._step.inputs[1].fill_(self.cache.length)
        with self.cache.adding(recorded):
            return self._step(self.cache.sequences)


class RunningAhead(EngineStep):
    def __init__(self, cache: ShardedCache, step: BatchStep) -> None:
        super().__init__(cache, step)
        with torch.inference_mode(False):
            self._chosen, self._was_chosen = torch.zeros((), dtype=torch.long).pin_memory(), torch.cuda.Event()

    def run_ahead(self, chosen: Any) -> tuple[int, Any]:
        """Queues the step for a token that the GPU has yet to choose, and only then waits for that token. The GPU thus
        never waits for the host. Returns the token and the logits of the next."""
        self._chosen.copy_(chosen, non_blocking=True)
        self._was_chosen.record()
        self._step.inputs[0].copy_(chosen.clamp(min=0))
        logits = self._run(UNKNOWN).clone()
        self._was_chosen.synchronize()
        self.cache.tokens[0, -1] = token = int(self._chosen)
        return token, logits


def can_run_ahead(cache: ShardedCache, engine: Engine) -> bool:
    """The host takes part in a step between nodes. A step in vain cannot be undone in a recurrent state."""
    return rank_of(engine).topology.nodes == 1 and not (cache.traits.recurrence or cache.traits.rope_switch)


def make_step(cache: ShardedCache, graph: bool) -> EagerStep:
    engine, wants_graph = cache.store, graph and cache.model.device.type == "cuda"
    if not isinstance(engine, Engine):
        if wants_graph:
            log.warning(
                "decoding eagerly, without a CUDA graph: the cache is in a service, and a graph needs an Engine"
            )
        return EagerStep(cache)
    step, device = BatchStep(cache, engine, 1), common_device(cache, engine)
    if graph and device == "cpu":
        step.fused = fused_model(cache.model, engine, 1)
        if step.fused:
            log.info("decoding with the fused step")
    elif wants_graph and (reason := step.capture() if device else "some ranks run on CPUs"):
        log.warning("decoding eagerly, without a CUDA graph: %s", reason)
    elif wants_graph:
        log.info("decoding in a CUDA graph%s", ", with the fused step" if step.fused else "")
    return (RunningAhead if step.has_graph and can_run_ahead(cache, engine) else EngineStep)(cache, step)
