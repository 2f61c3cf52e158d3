"""Runs the model for one new token of each sequence in a batch, eagerly or from a CUDA graph."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..api.sequence import Sequence
from ..engine.engine import Engine, rank_of
from ..engine.planned_step import PlannedStep
from ..errors import InvalidRequest
from . import attention, forward
from .cache import ShardedCache
from .capturable import as_in_a_graph
from .cleanup import with_cleanup
from .fused_check import fused_model
from .recurrent_layers import assign, state_of
from .traits import dry_run


class BatchStep:
    """Fill `inputs` with the token ids and their positions, and call it. `cache` gives the model and the geometry."""

    def __init__(self, cache: ShardedCache, engine: Engine, slots: int) -> None:
        self._cache, self._engine, self._model, self.slots = cache, engine, cache.model, slots
        self._step = PlannedStep(rank_of(engine), cache.sequences[0], [1] * slots, all_heads=True)
        with torch.inference_mode(False):  # Otherwise only calls in inference mode could fill it.
            self.inputs = torch.zeros((2, slots, 1), dtype=torch.long, device=cache.model.device)
        self._graphs: dict[bool, tuple[Any, Any]] = {}  # They come with their logits, and by whether they share pages.
        # A graph reads tensors that this holds. On CPUs, it runs in place of the model if it is set.
        self.fused: Callable[..., Any] | None = None
        self._bound: dict[int, Callable[[], Any]] = {}

    @property
    def has_graph(self) -> bool:
        return bool(self._graphs)

    def __call__(self, seqs: list[Sequence]) -> Any:
        """Returns the logits [slots, vocabulary]. With a graph, the next call overwrites them."""
        states = self._cache.resuming.states
        states.slots(self.slots)
        changing_states = states.in_slots(seqs)
        with self._step.plan(seqs) as lengths, changing_states:
            if not self._graphs:
                return self.fused(*self.inputs, self._attend_again) if self.fused else self._run(lengths[0])
            graph, logits = self._graphs[self._step._plan.shares_pages]
            graph.replay()
            return logits

    def _attend(self, layer: int, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
        return self._attend_once(layer, q[:, 0], k[:, 0], None if v is None else v[:, 0], options)[:, None]

    def _attend_once(self, layer: int, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
        return self._step.run(q, k, v, layer, **options)

    def _attend_again(self, layer: int, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
        """The fused step of CPUs passes the same tensors in every step."""
        if layer not in self._bound:
            self._bound[layer] = self._step._bind(q, k, v, layer, options)
        return self._bound[layer]()

    def _run(self, length: int) -> Any:
        model, state = self._model, self._cache.resuming.states.slots(self.slots)
        stand_in = self._cache.stand_in(length, state)
        inputs = {"input_ids": self.inputs[0], "position_ids": self.inputs[1]}
        if first := self._cache.traits.first_position:
            inputs["position_ids"] = self.inputs[1] + first
        logits = attention.run_with(model, self._attend, lambda: forward.last_logits(model, stand_in, **inputs))
        assign(state, state_of(stand_in.layers))
        return logits

    def capture(self) -> str | None:
        """Returns why there is no graph, if there is none. All ranks are on GPUs, and get the same answer."""
        cache, ranks = self._cache, self._cache.ranks
        stream, fused = torch.cuda.Stream(self._model.device), fused_model(self._model, self._engine, self.slots)
        if reason := None if fused else ranks.first_problem(_model_obstacle(cache, stream, self.slots)):
            return reason
        cache.resuming.states.slots(self.slots)
        graphs, pool = {}, torch.cuda.graph_pool_handle()
        with torch.cuda.stream(torch.cuda.current_stream()):  # A failed capture would leave its own stream current.
            try:
                for shares_pages in (False, True)[: self.slots]:
                    self._step._plan.captures_sharing, graph = shares_pages, torch.cuda.CUDAGraph()
                    with torch.no_grad(), torch.cuda.graph(graph, pool, stream):
                        if fused:
                            logits = fused(self.inputs[0], self.inputs[1], self._attend_once)
                        else:
                            logits = as_in_a_graph(self._model, lambda: self._run(cache.length))
                    graphs[shares_pages] = graph, logits
            except (RuntimeError, InvalidRequest) as error:
                reason = f"its capture failed ({str(error).splitlines()[0]})"
        if not (reason := ranks.first_problem(reason)):
            self._graphs, self.fused = graphs, fused
        return reason


def common_device(cache: ShardedCache, engine: Engine) -> str | None:
    """Returns "cuda" or "cpu" if all ranks have both the model and the cache on that kind of device."""
    own = [torch.device(engine.device).type, cache.model.device.type]
    kinds = {kind for theirs in cache.ranks.gather(own) for kind in theirs}
    return kinds.pop() if len(kinds) == 1 else None


def reads_length(cache: ShardedCache) -> bool:
    """Whether the model takes positions from the cache's length, of which a batch or a graph has no single one."""
    if cache.traits.chunk:
        return True
    inputs = torch.ones((1, 1), dtype=torch.long, device=cache.model.device)
    first, later = (dry_run(cache.model, inputs, inputs, cache.stand_in(length)) for length in (1, 1 << 20))
    return not all(torch.equal(a.q, b.q) and torch.equal(a.k, b.k) for a, b in zip(first, later, strict=True))


def _model_obstacle(cache: ShardedCache, stream: Any, slots: int) -> str | None:
    """Rehearses the step, which also prepares the stream for a capture."""
    model, state = cache.model, cache.traits.recurrence.zeros(slots)
    inputs, mode = torch.ones((slots, 1), dtype=torch.long, device=model.device), torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())

    def rehearse() -> None:
        dry_run(model, inputs, inputs, cache.stand_in(1, state))
        torch.cuda.set_sync_debug_mode("error")
        dry_run(model, inputs, inputs, cache.stand_in(1, state))

    try:
        with torch.cuda.stream(stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            with_cleanup(lambda: as_in_a_graph(model, rehearse), lambda: torch.cuda.set_sync_debug_mode(mode))
    except RuntimeError as error:
        return f"the model waits for the GPU within a step ({str(error).splitlines()[0]})"
    finally:
        stream.synchronize()
    if reads_length(cache):
        return "the model reads the cache's length in Python, which a replay would not do again"
    return None
