"""The model's decode step for one token: a CUDA graph where that can be had, else an ordinary call."""

import functools
import logging
import warnings
from typing import Any

import numpy as np
import torch

from ..engine.engine import Engine
from . import forward, attention
from .cache import ShardedCache
from .length_cache import LengthCache
from .norms import fused_norms
from .compatibility import dry_run

log = logging.getLogger(__name__)


class EagerStep:
    def __init__(self, cache: ShardedCache) -> None:
        self.cache, self.sequence = cache, cache.sequences[0]

    def __call__(self, token: int) -> Any:
        """Caches the token and returns the logits [1, vocabulary] of the next."""
        model = self.cache.model
        return forward.last_logits(model, self.cache, input_ids=torch.tensor([[token]], device=model.device))


class GraphStep(EagerStep):
    """The sequence must have a reservation."""

    def __init__(self, cache: ShardedCache, stream: Any) -> None:
        super().__init__(cache)
        self._token, self._position = torch.zeros((2, 1, 1), dtype=torch.long, device=cache.model.device)
        self._graph, stand_in = torch.cuda.CUDAGraph(), LengthCache(len(cache.layers), cache.length)
        attend = functools.partial(cache.attend, [0], [None])
        with (
            attention.attending(cache.model, attend),
            fused_norms(cache.model),
            torch.cuda.graph(self._graph, stream=stream),
        ):
            self._logits = forward.last_logits(cache.model, stand_in, input_ids=self._token, position_ids=self._position)

    def __call__(self, token: int) -> Any:
        """The next call overwrites the result."""
        self._token.fill_(token)
        self._position.fill_(self.cache.length)
        self._graph.replay()
        self.cache.set_tokens(np.append(self.cache.tokens, np.array([[token]], np.int32), axis=1))
        return self._logits


def make_step(cache: ShardedCache, graph: bool) -> EagerStep:
    if not graph or cache.model.device.type != "cuda":
        return EagerStep(cache)
    stream = torch.cuda.Stream(cache.model.device)
    reason = _why_not_this_store(cache) or next(filter(None, cache.ranks.gather(_why_not(cache, stream))), None)
    if not reason:
        step, reason = _capture(cache, stream)
        reason = next(filter(None, cache.ranks.gather(reason)), None)
        if step and not reason:
            log.info("decoding in a CUDA graph")
            return step
    log.warning("decoding eagerly, without a CUDA graph: %s", reason)
    return EagerStep(cache)


def _capture(cache: ShardedCache, stream: Any) -> tuple[GraphStep | None, str | None]:
    with torch.cuda.stream(torch.cuda.current_stream()):  # a failed capture would leave its own stream current
        try:
            return GraphStep(cache, stream), None
        except RuntimeError as error:
            return None, f"its capture failed ({str(error).splitlines()[0]})"


def _why_not_this_store(cache: ShardedCache) -> str | None:
    if not isinstance(cache.store, Engine):
        return "the cache is in a service, and a graph needs an Engine"
    stats = cache.store.stats()
    if any(rank["device"] == "cpu" for rank in stats["ranks"]):
        return "some ranks run on CPUs"
    return "the ranks are on several nodes" if stats["nodes"] > 1 else None


def _why_not(cache: ShardedCache, stream: Any) -> str | None:
    """Rehearses the step, which also prepares the stream for a capture."""
    model, mode = cache.model, torch.cuda.get_sync_debug_mode()
    inputs = torch.ones((1, 1), dtype=torch.long, device=model.device)
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream), fused_norms(model), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            first = dry_run(model, inputs, inputs, cache.length)
            torch.cuda.set_sync_debug_mode("error")
            later = dry_run(model, inputs, inputs, cache.length + (1 << 20))
    except RuntimeError as error:
        return f"the model waits for the GPU within a step ({str(error).splitlines()[0]})"
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        stream.synchronize()
    if not all(torch.equal(a.q, b.q) and torch.equal(a.k, b.k) for a, b in zip(first, later, strict=True)):
        return "the model reads the cache's length in Python, which a replay would not do again"
    return None
