"""`Document` answers prompts that share a long text. It prefills only what is new, and then decodes."""

import datetime
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from .. import checks
from ..api.geometry import MAX_TOKENS
from ..api.store import Store
from ..errors import CacheFull, Error, InvalidRequest
from ..kernels.abi import BLOCK_BYTES, PAGE_TOKENS
from ..kernels.layout import divide_up
from ..sizes import format_size
from . import forward
from .decode_step import EagerStep, make_step
from .named_document import NamedDocument
from .patch import attach
from .position_limit import check_position_limit
from .sampling import NOT_FINITE, Sampler

Progress = Callable[[int, int], None]


def _stop_tokens(stop: Any) -> set[int]:
    try:
        return {operator.index(token) for token in stop if token is not None}
    except TypeError:
        raise InvalidRequest(
            f"stop must be a list of token ids, not {checks.shown(stop)}: to stop at a text, leave the loop over the "
            "tokens, or use model.generate with stop_strings"
        ) from None


class Document:
    """Holds one sequence for a model. Each prompt reuses the prefix that it shares with the one before.

    With a `name` the cache outlasts this object, in the store and its checkpoints. `graph=False` decodes eagerly.
    """

    def __init__(
        self,
        model: Any,
        store: Store,
        *,
        name: str | None = None,
        cache_dtype: Any = None,
        chunk_tokens: int = forward.CHUNK_TOKENS,
        graph: bool = True,
        max_model_len: int | None = None,
    ) -> None:
        self._chunk_tokens = checks.integer("chunk_tokens", chunk_tokens, 1, MAX_TOKENS)
        self._graph = checks.flag("graph", graph)
        self._max_model_len = (
            None if max_model_len is None else checks.integer("max_model_len", max_model_len, 1, MAX_TOKENS)
        )
        self._step: EagerStep | None = None
        self.cache = attach(model, store, cache_dtype=cache_dtype)
        try:
            self._named = None if name is None else NamedDocument(self.cache, name)
        except InvalidRequest:
            self.cache.free()
            raise
        self.created: datetime.datetime = self._named.created if self._named else datetime.datetime.now()
        self.logits: Any = None  # The last generated token was chosen from these, shaped [1, vocabulary].
        self._prompts = 0

    def __enter__(self) -> "Document":
        return self

    def __exit__(self, exception: type | None, *_: object) -> None:
        if not exception or self.cache.ranks.size == 1:  # Closing is collective, and other ranks may not have failed.
            self.close()

    def close(self) -> None:
        """Frees the cache. What is stored under the name stays."""
        self._step = None
        self.cache.free()

    def generate(
        self,
        tokens: Any,
        *,
        max_new_tokens: int = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
        progress: Progress | None = None,
    ) -> Iterator[int]:
        """Prefills the prompt's token ids, then returns an iterator over the new ones, the stop token included.

        `stop` defaults to the model's end tokens. `progress(cached, total)` is called before each chunk and at the end.
        """
        sampler, model = Sampler(temperature, top_k, top_p, seed), self.cache.model
        count, prompt = checks.integer("max_new_tokens", max_new_tokens, 1, MAX_TOKENS), self._check_prompt(tokens)
        ends = _stop_tokens(np.ravel(model.generation_config.eos_token_id) if stop is None else stop)
        check_position_limit(model.config, len(prompt), count, self._max_model_len)
        self._prompts += 1
        self._resume(prompt, count)
        logits = self._prefill(prompt, progress or (lambda cached, total: None))
        if count > 1 and not (self._step and self._step.is_current()):
            self._step = None  # The old graph's memory goes before the next is captured.
            self._step = make_step(self.cache, self._graph)
        return self._decode(logits, count, sampler, ends, self._prompts)

    def _check_prompt(self, tokens: Any) -> np.ndarray:
        prompt = np.asarray(tokens.cpu() if torch.is_tensor(tokens) else tokens)
        prompt = prompt[0] if prompt.ndim == 2 and len(prompt) == 1 else prompt
        known = self.cache.model.get_input_embeddings().num_embeddings
        is_list = prompt.ndim == 1 and prompt.dtype.kind in "iu" and len(prompt) > 0
        if not (is_list and 0 <= prompt.min() <= prompt.max() < known):
            raise InvalidRequest(f"a prompt must be one or more token ids below {known}, not {checks.shown(tokens)}")
        self.cache.ranks.check_same(prompt)
        return prompt.astype(np.int32)

    def _resume(self, prompt: np.ndarray, new_tokens: int) -> None:
        """Goes back to the longest cached beginning of the prompt, and reserves room for the rest and the answer."""
        cache, named = self.cache, self._named
        cache.match_prefix(prompt[None])
        fork, stored_tokens = named.fork_prefix(prompt[:-1]) if named else (None, 0)
        shared = fork.length() if fork else 0
        try:
            if named and fork and shared > cache.length:
                named.spot_check(fork, prompt)
                fork, cache.sequences[0] = cache.sequences[0], fork
                cache.tokens = prompt[None, :shared]
        finally:
            if fork:
                fork.free()
        seq, missing = cache.sequences[0], len(prompt) + new_tokens - cache.length
        try:
            seq.reserve(missing)
        except CacheFull as error:
            self._check_room(missing, stored_tokens - shared, error)
            assert named
            named.save(seq, prompt[: cache.length])  # This frees the part of the stored text that the prompt lacks.
            seq.reserve(missing)

    def _check_room(self, tokens: int, reclaimable: int, error: CacheFull) -> None:
        seq, ranks = self.cache.sequences[0], self.cache.store.stats()["ranks"]

        def bytes_per_rank(count: int) -> int:
            return (
                seq.layers * BLOCK_BYTES * seq._geometry.layout.blocks_for(divide_up(count, PAGE_TOKENS * len(ranks)))
            )

        free = min(rank["capacity_bytes"] - rank["used_bytes"] for rank in ranks)
        if not reclaimable or bytes_per_rank(tokens + 1) + 2 * bytes_per_rank(1) > free + bytes_per_rank(reclaimable):
            raise CacheFull(
                f"{tokens} more tokens need {format_size(bytes_per_rank(tokens))} of cache on each of {len(ranks)} "
                f"rank(s), and {format_size(free)} is free: add ranks, raise cache_size (--cache-size), or choose "
                "cache_dtype (--cache-dtype) int8"
            ) from error

    def _prefill(self, prompt: np.ndarray, progress: Progress) -> Any:
        progress(self.cache.length, len(prompt))
        for logits in forward.prefill(self.cache, prompt[None], self._chunk_tokens):
            self._agree_on(Sampler().choose(logits))  # This waits for the GPU, and keeps NaN from being stored.
            if self._named:
                self._named.save(self.cache.sequences[0], prompt[: self.cache.length])
            progress(self.cache.length, len(prompt))
        return logits

    def _decode(self, logits: Any, count: int, sampler: Sampler, ends: set[int], prompt_number: int) -> Iterator[int]:
        for remaining in reversed(range(count)):
            self.logits, length = logits, self.cache.length
            token = self._agree_on(sampler.choose(logits))
            yield token
            if token in ends or not remaining:
                return
            if (prompt_number, length) != (self._prompts, self.cache.length) or not self._step:
                raise InvalidRequest("the document has moved on to another prompt, or is closed: ask again")
            logits = self._step(token)

    def _agree_on(self, token: int) -> int:
        """Returns rank 0's token on every rank."""
        chosen = self.cache.ranks.gather(token)
        if NOT_FINITE in chosen:
            self.cache.reset()  # This raises the store's own error, if it has one.
            raise Error("the model's logits are not finite: in float16, try dtype (--dtype) bfloat16 or float32")
        return chosen[0]
