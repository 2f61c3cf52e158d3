"""Runs the model for one token, in a CUDA graph where that is possible and else as an ordinary call."""

import functools
import logging
import warnings
from typing import Any

import numpy as np
import torch

from ..engine.engine import Engine
from . import attention, forward
from .cache import ShardedCache
from .cleanup import with_cleanup
from .compatibility import dry_run
from .norms import with_fused_norms
from .tensorless_cache import FixedLengthCache

log = logging.getLogger(__name__)


def _captured_state(cache: ShardedCache) -> list[Any]:
    """A graph holds the addresses of the sequence and the weights, and only the code that ran during its capture."""
    state: list[Any] = [cache.sequences[0], cache.model_identity]
    for module in cache.model.modules():
        tensors = (*module._parameters.values(), *module._buffers.values())
        state += [id(module), *module._forward_hooks, *module._forward_pre_hooks]
        state += [tensor.data_ptr() for tensor in tensors if tensor is not None]
    return state


class EagerStep:
    def __init__(self, cache: ShardedCache) -> None:
        self.cache, self._made_for = cache, _captured_state(cache)

    def is_current(self) -> bool:
        return not any(self.cache.ranks.gather(self._made_for != _captured_state(self.cache)))

    def __call__(self, token: int) -> Any:
        """Caches the token and returns the logits [1, vocabulary] of the next."""
        model = self.cache.model
        return forward.last_logits(model, self.cache, input_ids=torch.tensor([[token]], device=model.device))


class GraphStep(EagerStep):
    """The sequence must have a reservation."""

    def __init__(self, cache: ShardedCache, stream: Any) -> None:
        super().__init__(cache)
        self._token, self._position = torch.zeros((2, 1, 1), dtype=torch.long, device=cache.model.device)
        self._graph, stand_in = torch.cuda.CUDAGraph(), FixedLengthCache(len(cache.layers), cache.length)
        attend = functools.partial(cache.attend, [0], [None])
        model, inputs = cache.model, {"input_ids": self._token, "position_ids": self._position}

        def capture() -> Any:
            with torch.cuda.graph(self._graph, stream=stream):
                return forward.last_logits(model, stand_in, **inputs)

        self._logits = attention.run_with(model, attend, lambda: with_fused_norms(model, capture))

    def __call__(self, token: int) -> Any:
        """The next call overwrites the result."""
        self._token.fill_(token)
        self._position.fill_(self.cache.length)
        self._graph.replay()
        self.cache.tokens = np.append(self.cache.tokens, np.array([[token]], np.int32), axis=1)
        return self._logits


def make_step(cache: ShardedCache, graph: bool) -> EagerStep:
    if not graph or cache.model.device.type != "cuda":
        return EagerStep(cache)
    stream = torch.cuda.Stream(cache.model.device)
    reason = _store_obstacle(cache) or cache.ranks.first_problem(_model_obstacle(cache, stream))
    if not reason:
        step, reason = _capture(cache, stream)
        reason = cache.ranks.first_problem(reason)
        if step and not reason:
            log.info("decoding in a CUDA graph")
            return step
    log.warning("decoding eagerly, without a CUDA graph: %s", reason)
    return EagerStep(cache)


def _capture(cache: ShardedCache, stream: Any) -> tuple[GraphStep | None, str | None]:
    with torch.cuda.stream(torch.cuda.current_stream()):  # A failed capture would leave its own stream current.
        try:
            return GraphStep(cache, stream), None
        except RuntimeError as error:
            return None, f"its capture failed ({str(error).splitlines()[0]})"


def _store_obstacle(cache: ShardedCache) -> str | None:
    if not isinstance(cache.store, Engine):
        return "the cache is in a service, and a graph needs an Engine"
    stats = cache.store.stats()
    if any(rank["device"] == "cpu" for rank in stats["ranks"]):
        return "some ranks run on CPUs"
    return "the ranks are on several nodes" if stats["nodes"] > 1 else None


def _model_obstacle(cache: ShardedCache, stream: Any) -> str | None:
    """Rehearses the step, which also prepares the stream for a capture."""
    model, mode = cache.model, torch.cuda.get_sync_debug_mode()
    inputs = torch.ones((1, 1), dtype=torch.long, device=model.device)
    stream.wait_stream(torch.cuda.current_stream())

    def rehearse() -> tuple[Any, Any]:
        first = dry_run(model, inputs, inputs, cache.length)
        torch.cuda.set_sync_debug_mode("error")
        return first, dry_run(model, inputs, inputs, cache.length + (1 << 20))

    try:
        with torch.cuda.stream(stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            first, later = with_cleanup(
                lambda: with_fused_norms(model, rehearse), lambda: torch.cuda.set_sync_debug_mode(mode)
            )
    except RuntimeError as error:
        return f"the model waits for the GPU within a step ({str(error).splitlines()[0]})"
    finally:
        stream.synchronize()
    if not all(torch.equal(a.q, b.q) and torch.equal(a.k, b.k) for a, b in zip(first, later, strict=True)):
        return "the model reads the cache's length in Python, which a replay would not do again"
    return None
