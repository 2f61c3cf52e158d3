"""Runs the model for the scheduler: on parts of prompts, or on one token of each answer in a batch."""

import logging
import math
from typing import Any

import numpy as np
import torch

from ...api.geometry import MAX_TOKENS
from ...api.sequence import Sequence
from ...api.tensors import as_tensor
from ...cache.footprint import CHUNK_TOKENS
from ...engine.engine import Engine, rank_of
from ...kernels.abi import PAGE_TOKENS, STEP_SEQUENCES
from ...models.recognition import why_not_fused
from ...questions.question import LOWEST_LOGPROB
from .. import forward
from ..batch_step import BatchStep, common_device, reads_length
from ..cache import ShardedCache
from ..decode_step import can_run_ahead
from ..fused_check import fused_model
from ..greedy import greedy
from ..identity import identify
from .copies import upload
from .generation import Generation
from .messages import Logprobs
from .packing import can_pack, prefill_packed

log = logging.getLogger(__name__)
MOST_CPU_TOKENS = 8  # For a larger batch, PyTorch's products are faster than the fused step's.


def logprobs_of(row: list[float], top: int) -> Logprobs:
    """Takes the first `top` alternatives from a row of `forward.logprob_rows`."""
    listed = len(row) // 2
    own, *values = (max(value, LOWEST_LOGPROB) for value in row[: 1 + min(top, listed)])
    return Logprobs(own, [int(token) for token in row[1 + listed :][:top]], values)


class Runner:
    runs_ahead = False

    def __init__(self, cache: ShardedCache, engine: Engine, chunk_tokens: int | None) -> None:
        """`cache` is empty, and stays so."""
        self.engine, self.chunk_tokens = engine, chunk_tokens or CHUNK_TOKENS
        self.model = model = cache.model
        self.cache, self.resuming = cache, cache.resuming
        cache.model_identity = cache.model_identity or identify(model)
        self._can_batch = not cache.ranks.first_problem("no" if reads_length(cache) else None)
        self.can_pack = self._can_batch and all(cache.ranks.gather(can_pack(cache)))
        self._steps: dict[int, BatchStep] = {}
        self._graph_sizes: list[int] = []
        self.logits: Any = None
        # A new token costs as much in the weights as it does in attending to so many cached ones.
        config, shares = model.config.get_text_config(decoder=True), self.cache.partition
        weights = sum(weight.numel() for weight in model.parameters()) * (shares.share.parts if shares else 1)
        self._dense_tokens = self.cache.ranks.broadcast(weights / (2 * cache.sequences[0].layers * config.hidden_size))

    def prepare_steps(self, most_slots: int) -> None:
        """Makes the steps that are faster than the model's own code, where the device and the model allow it."""
        device, most_slots = common_device(self.cache, self.engine), most_slots if self._can_batch else 1
        if device == "cuda":
            self._capture(most_slots)
        elif device == "cpu" and (fused := fused_model(self.model, self.engine, 1)):
            for slots in range(1, min(most_slots, MOST_CPU_TOKENS) + 1):
                self._step_of(slots).fused = fused
            self._log(logging.INFO, "decoding with the fused step")
        elif self.model.device.type == "cuda":
            self._log(logging.WARNING, "decoding without a CUDA graph: some ranks run on CPUs")

    def _capture(self, most_slots: int) -> None:
        """Makes graphs for batches of 1, 2, 4 and more. A batch runs in the smallest one that holds it."""
        self.resuming.states.slots(most_slots)
        if not why_not_fused(self.model):
            from ...models.fused_batch import join_projections

            join_projections(self.model)
        for slots in sorted({min(1 << power, most_slots) for power in range(most_slots.bit_length() + 1)}):
            if reason := self._step_of(slots).capture():
                self._log(logging.WARNING, f"batches of {slots} and more are decoded without a CUDA graph: {reason}")
                return
            self._graph_sizes.append(slots)
        self.runs_ahead = self._can_batch and can_run_ahead(self.cache, self.engine)
        self._log(logging.INFO, f"decoding in CUDA graphs{', with the fused step' * bool(self._steps[1].fused)}")

    def warm_up(self, most_tokens: int) -> None:
        """On a GPU, compiles the remaining kernels, and shows before any request whether a whole chunk fits."""
        seq, is_on_gpu = self.cache.new_sequence(), self.model.device.type == "cuda"
        longest = self.resuming.chunk_end(0, self.chunk_tokens, most_tokens, set())
        for count in (1, 2, PAGE_TOKENS, longest) if is_on_gpu else (1,):
            tokens = np.zeros(min(count, longest), np.int32)
            logits = forward.prefill_chunk(self.cache.holding(seq, tokens[:0]), tokens[None])
            self.resuming.truncate(seq, 0)
        seq.free()
        for scores in (logits, logits.float()):  # Penalties and masks make them float32.
            greedy(scores, self.engine.device)
        self.vocabulary: int = min(logits.shape[1], self.model.get_input_embeddings().num_embeddings)

    def _log(self, level: int, message: str) -> None:
        if self.cache.ranks.rank == 0:
            log.log(level, "%s", message)

    def _step_of(self, count: int) -> BatchStep:
        slots = next((size for size in self._graph_sizes if size >= count), count)
        if slots not in self._steps:
            self._steps[slots] = BatchStep(self.cache, self.engine, slots)
        return self._steps[slots]

    def work(self, cached: int, tokens: int) -> float:
        """The time of a chunk is roughly proportional to this."""
        return tokens * (self._dense_tokens + cached + tokens / 2)

    def affordable(self, cached: int, work: float) -> int:
        """Returns the size of the chunk that takes this work, in whole pages."""
        each = self._dense_tokens + cached
        pages = int(min(math.sqrt(each * each + 2 * work) - each, MAX_TOKENS)) // PAGE_TOKENS
        return min(max(pages, 1) * PAGE_TOKENS, self.chunk_tokens)

    def prefill(self, generation: Generation, count: int) -> list[Logprobs] | None:
        """Caches up to `count` more tokens. Returns any scores that are wanted, or None if a logit is not finite."""
        assert generation.seq
        tokens, top = generation.tokens(), generation.order.prompt_logprobs or 0
        cache, scores = self.cache.holding(generation.seq, tokens[: generation.cached]), []
        if generation.is_scoring:
            rows = forward.score_chunk(cache, tokens, count, top)
            is_finite, scores = not rows.isnan().any(), [logprobs_of(row, top) for row in rows.tolist()]
        else:
            logits = forward.prefill_chunk(cache, tokens[None, : cache.length + count])
            is_finite = bool(logits.max().isfinite())
        generation.cached = cache.length
        return scores if all(cache.ranks.gather(is_finite)) else None

    def prefill_together(self, batch: list[Generation]) -> list[bool]:
        """Caches the rest of each prompt, and returns for each whether its logits are finite. It needs `can_pack`."""
        are_finite = prefill_packed(self.cache, self.engine, batch).amax(dim=1).isfinite().tolist()
        for generation in batch:
            generation.cached = generation.length - 1
        return list(map(all, zip(*self.cache.ranks.gather(are_finite), strict=True)))

    def decode(self, batch: list[Generation]) -> None:
        """Leaves a row of `logits` for each answer. If it raises `CacheFull`, nothing has changed."""
        traits = self.cache.traits
        if self._can_batch and not traits.rope_switch:
            self.logits = self._decode(batch)
            return
        groups: dict[Any, list[Generation]] = {}
        for generation in batch:
            assert generation.seq
            generation.seq.reserve(1)
            if not traits.crosses_switch(generation.cached, generation.cached + 1):
                is_long = generation.cached > (traits.rope_switch or 0)
                groups.setdefault(is_long if self._can_batch else generation, []).append(generation)
        rows = self._switch_rope([each for each in batch if traits.crosses_switch(each.cached, each.cached + 1)])
        for group in groups.values():
            rows.update(zip(group, self._decode(group).clone(), strict=True))
        self.logits = torch.stack([rows[generation] for generation in batch])

    def _switch_rope(self, batch: list[Generation]) -> dict[Generation, Any]:
        """These answers have just become long texts, whose keys are all rotated otherwise. Returns their logits."""
        unused, rows = list[Sequence](), {}
        try:
            for generation in batch:  # All room is taken before anything changes.
                unused.append(self.cache.new_sequence())
                unused[-1].reserve(generation.length)
            for generation in batch:
                assert generation.seq
                tokens = generation.tokens()
                logits = forward.prefill_chunk(self.cache.holding(unused[0], tokens[:0]), tokens[None])
                rows[generation] = logits[0, : self.vocabulary]
                unused.append(generation.seq)
                generation.seq = unused.pop(0)
        finally:
            for seq in unused:
                seq.free()
        return rows

    def decode_ahead(self, batch: list[Generation], chosen: Any) -> None:
        """Like `decode`, for tokens that only rank 0's device knows yet. The other ranks pass None."""
        if (core := rank_of(self.engine)).topology.size > 1:  # A sum takes them to the others on the GPUs' streams.
            row = torch.zeros((1, STEP_SEQUENCES), device=self.model.device, dtype=torch.float32)
            if chosen is not None:
                row[0, : len(batch)] = chosen
            chosen = core.sum(core.backend.own.ranks, as_tensor("tokens", row))[0, : len(batch)]
        self.logits = self._decode(batch, chosen)

    def _decode(self, batch: list[Generation], chosen: Any = None) -> Any:
        step = self._step_of(len(batch))
        inputs = np.zeros((2, step.slots, 1), np.int64)
        inputs[:, : len(batch), 0] = [each.last_token for each in batch], [each.cached for each in batch]
        step.inputs.copy_(upload(inputs, step.inputs.device))
        if chosen is not None:  # In place of a choice that has failed, any token will do.
            torch.clamp(chosen.long(), min=0, out=step.inputs[0, : len(batch), 0])
        return step([each.seq for each in batch if each.seq])[: len(batch), : self.vocabulary]
