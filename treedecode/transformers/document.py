"""Questions about one long text: prefill what is new, then decode as fast as the device allows."""

import datetime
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
from .patch import attach
from .named import Keeper
from .sampling import NOT_FINITE, Sampler
from .decode_step import EagerStep, make_step

Progress = Callable[[int, int], None]


def position_limit(config: Any) -> int | None:
    text = config.get_text_config(decoder=True)
    limit, rope = getattr(text, "max_position_embeddings", None), getattr(text, "rope_parameters", None) or {}
    if limit and rope.get("rope_type") == "yarn":  # which is turned on without touching the limit
        limit = max(limit, int(rope.get("original_max_position_embeddings", 0) * (rope.get("factor") or 1)))
    return limit


def check_position_limit(config: Any, prompt_tokens: int, new_tokens: int) -> None:
    if (limit := position_limit(config)) and prompt_tokens + new_tokens > limit:
        raise InvalidRequest(
            f"{prompt_tokens} tokens of prompt and up to {new_tokens} new ones exceed the model's position limit of "
            f"{limit}: shorten the text, lower max_new_tokens (--max-new-tokens), or take a model with a longer context"
        )


class Document:
    """One sequence for a model, of which each prompt keeps what it begins with.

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
    ) -> None:
        self._chunk_tokens = checks.integer("chunk_tokens", chunk_tokens, 1, MAX_TOKENS)
        self._graph = checks.flag("graph", graph)
        self._step: EagerStep | None = None
        self.cache = attach(model, store, cache_dtype=cache_dtype)
        try:
            self._keeper = None if name is None else Keeper(model, store, name, self.cache.sequences[0].dtype)
        except InvalidRequest:
            self.cache.free()
            raise
        self.created: datetime.datetime = self._keeper.created if self._keeper else datetime.datetime.now()
        self.logits: Any = None  # [1, vocabulary], of the token last generated
        self._prompts = 0

    def __enter__(self) -> "Document":
        return self

    def __exit__(self, exception: type | None, *_: object) -> None:
        if not exception or self.cache.ranks.size == 1:  # else the other ranks may not be coming
            self.close()

    def close(self) -> None:
        """Frees all but what is kept under the name."""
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
        count, prompt = checks.integer("max_new_tokens", max_new_tokens, 1, MAX_TOKENS), self._checked(tokens)
        ends = model.generation_config.eos_token_id if stop is None else list(stop)
        check_position_limit(model.config, len(prompt), count)
        self._prompts += 1
        self._resume(prompt, count)
        logits = self._prefill(prompt, progress or (lambda cached, total: None))
        if count > 1 and not (self._step and self._step.sequence is self.cache.sequences[0]):
            self._step = make_step(self.cache, self._graph)
        return self._decode(logits, count, sampler, np.ravel([] if ends is None else ends).tolist(), self._prompts)

    def _checked(self, tokens: Any) -> np.ndarray:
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
        cache, keeper = self.cache, self._keeper
        cache.match_prefix(prompt[None])
        kept, kept_tokens = keeper.fork_matching(prompt[:-1]) if keeper else (None, 0)
        shared = kept.length() if kept else 0
        if kept and shared > cache.length:
            kept, cache.sequences[0] = cache.sequences[0], kept
            cache.set_tokens(prompt[None, :shared])
        if kept:
            kept.free()
        seq, missing = cache.sequences[0], len(prompt) + new_tokens - cache.length
        try:
            seq.reserve(missing)
        except CacheFull as error:
            self._check_room(missing, kept_tokens - shared, error)
            assert keeper
            keeper.keep(seq, prompt[: cache.length])  # lets go of the kept document's other end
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
            self._agreed(Sampler().choose(logits))  # waits for the GPU, and keeps NaN out of the named document
            if self._keeper:
                self._keeper.keep(self.cache.sequences[0], prompt[: self.cache.length])
            progress(self.cache.length, len(prompt))
        return logits

    def _decode(self, logits: Any, count: int, sampler: Sampler, ends: list[int], prompt_number: int) -> Iterator[int]:
        for remaining in reversed(range(count)):
            self.logits, length = logits, self.cache.length
            token = self._agreed(sampler.choose(logits))
            yield token
            if token in ends or not remaining:
                return
            if (prompt_number, length) != (self._prompts, self.cache.length) or not self._step:
                raise InvalidRequest("the document has moved on to another prompt, or is closed: ask again")
            logits = self._step(token)

    def _agreed(self, token: int) -> int:
        """Rank 0's token."""
        chosen = self.cache.ranks.gather(token)
        if NOT_FINITE in chosen:
            self.cache.reset()  # raises the store's own error, if it has one
            raise Error("the model's logits are not finite: in float16, try dtype (--dtype) bfloat16 or float32")
        return chosen[0]
