"""The part of `Document` that works on token ids. It prefills only what is new, and then decodes."""

import datetime
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from .. import checks
from ..api.geometry import MAX_TOKENS
from ..api.store import Store
from ..engine.engine import Engine
from ..errors import CacheFull, Error, InvalidRequest, SnapshotError
from ..questions.question import MAX_NEW_TOKENS
from ..sizes import format_size
from . import forward
from .cache import ShardedCache
from .decode_step import EagerStep, RunningAhead, make_step
from .greedy import NOT_FINITE
from .named_document import NamedDocument
from .padding import common_prefix
from .patch import attach
from .position_limit import check_position_limit
from .room import CacheRoom
from .sampling import Sampler

Progress = Callable[[int, int], None]


def _stop_tokens(stop: Any) -> set[int]:
    try:
        return {operator.index(token) for token in stop if token is not None}
    except TypeError:
        raise InvalidRequest(
            f"stop must be a list of token ids, not {checks.shown(stop)}: to stop at a text, leave the loop over the "
            "tokens, or use model.generate with stop_strings"
        ) from None


def _now(cache: ShardedCache) -> datetime.datetime:
    """Some chat templates print the date, and all ranks must get the same prompt."""
    return datetime.datetime.fromisoformat(cache.ranks.broadcast(datetime.datetime.now().isoformat()))


class TokenDocument:
    def __init__(
        self,
        model: Any,
        store: Store,
        name: str | None,
        has_text: bool,
        cache_dtype: Any,
        chunk_tokens: int,
        graph: bool,
        max_model_len: int | None,
    ) -> None:
        self._chunk_tokens = checks.integer("chunk_tokens", chunk_tokens, 1, MAX_TOKENS)
        self._graph = checks.flag("graph", graph)
        self._max_model_len = (
            None if max_model_len is None else checks.integer("max_model_len", max_model_len, 1, MAX_TOKENS)
        )
        self._step: EagerStep | None = None
        self.cache = attach(model, store, cache_dtype=cache_dtype)
        self._room = CacheRoom(self.cache)
        try:
            self._named = None if name is None else NamedDocument(self.cache, name, has_text)
        except (InvalidRequest, SnapshotError):
            self.cache.free()
            raise
        self.cache.recall = self._named.recall if self._named else None
        self.created: datetime.datetime = self._named.created if self._named else _now(self.cache)
        self.logits: Any = None  # The last generated token was chosen from these, shaped [1, vocabulary].
        self._prompts = 0

    def __exit__(self, exception: type | None, *_: object) -> None:
        if not exception or self.cache.ranks.size == 1:  # Closing is collective, and other ranks may not have failed.
            self.close()

    def close(self) -> None:
        """Frees this object's cache. A named document stays in the store."""
        self._step = None
        self._finish_saving()
        self.cache.free()

    def _finish_saving(self) -> None:
        if self._named:
            self._named.finish()

    def generate(
        self,
        tokens: Any,
        *,
        max_new_tokens: int = MAX_NEW_TOKENS,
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
        if self.cache.ranks.size > 1:
            sampler.share_draws(self.cache.ranks.broadcast)
        self._prompts += 1
        self._resume(prompt, count)
        if count > 1 and not (self._step and self._step.is_current()):
            self._finish_saving()  # A save's copies would spoil the capture of a graph.
            self._step = None  # This frees the old graph's memory before the next is captured.
            self._step = make_step(self.cache, self._graph)
        return self._decode(self._prefill(prompt, progress, asks=True), count, sampler, ends, self._prompts)

    def _resume_text(self, tokens: Any) -> np.ndarray:
        """Keeps what is cached of a text that nothing follows yet, and returns its checked ids."""
        text = self._check_prompt(tokens)
        check_position_limit(self.cache.model.config, len(text), 0, self._max_model_len)
        self._prompts += 1
        self._resume(np.append(text, text[-1]), 0)  # A prompt's last token is never taken from the cache.
        return text

    def _cache_rest(self, text: np.ndarray, progress: Progress | None) -> None:
        if self._prefill(text, progress) is None:
            self._keep(text, is_last=True)

    def _score(self, tokens: Any, start: int, progress: Progress | None) -> Any:
        text, model = self._check_prompt(tokens), self.cache.model
        start = checks.integer("start", start, 1, len(text))
        check_position_limit(model.config, len(text), 0, self._max_model_len)
        self._prompts += 1
        self._resume(text[:start], len(text) - start)
        if start - 1 > self.cache.length:
            self._prefill(text[: start - 1], None)
        scores = torch.empty(len(text) - start, device=model.device, dtype=torch.float32)
        while (first := self.cache.length) < len(text) - 1:
            if progress:
                progress(first, len(text) - 1)
            chunk = forward.score_chunk(self.cache, text, self._chunk_tokens)[:, 0]
            self._room.mark_rows(is_stop=False)
            self._broadcast_token(NOT_FINITE if chunk.isnan().any() else 0)
            scores[first - start + 1 :][: len(chunk)] = chunk
        if progress:
            progress(len(text) - 1, len(text) - 1)
        if self.cache.length:
            self._keep(text, is_last=True)
            self._finish_saving()
        return scores

    def _keep(self, prompt: np.ndarray, is_last: bool) -> None:
        if not self._named:
            return
        seq, resuming, tokens = self.cache.sequences[0], self.cache.resuming, prompt[: self.cache.length]
        if not (self.cache.traits.recurrence and resuming.is_due(seq, is_stop=True)):
            self._named.keep(seq, tokens, is_last)
            return
        # Another job can go on only from a mark. This sequence has its own state, and needs none for every chunk.
        marked = resuming.fork(seq)
        try:
            resuming.mark(marked)
            self._named.keep(marked, tokens, is_last)
        except CacheFull as error:
            raise CacheFull(
                f"a named document needs room for two copies of the model's recurrent state, each of "
                f"{format_size(resuming.mark_bytes)} or more: add ranks, or raise cache_size (--cache-size)"
            ) from error
        finally:
            marked.free()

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
        """Rolls back to the longest cached prefix of the prompt, and reserves room for the rest and the answer."""
        cache = self.cache
        cache.match_prefix(prompt[None])
        reclaimable = self._named.recall(cache, prompt[:-1]) if self._named else 0
        seq, missing = cache.sequences[0], len(prompt) + new_tokens - cache.length
        try:
            seq.reserve(missing, at_once=self._chunk_tokens)
        except CacheFull as error:
            if cache.resuming.unmark_all(seq):
                self._resume(prompt, new_tokens)
                return
            self._check_room(missing, reclaimable, error)
            self._finish_saving()
            self._keep(prompt, is_last=False)  # This frees the named tokens that differ from the prompt.
            seq.reserve(missing, at_once=self._chunk_tokens)

    def _check_room(self, tokens: int, reclaimable: int, error: CacheFull) -> None:
        ranks, free = self._room.ranks, self._room.free_bytes()
        bytes_per_rank = functools.partial(self._room.bytes_per_rank, at_once=self._chunk_tokens)
        if not reclaimable or bytes_per_rank(tokens + 1) + 2 * bytes_per_rank(1) > free + bytes_per_rank(reclaimable):
            raise CacheFull(
                f"{tokens} more tokens need {format_size(bytes_per_rank(tokens))} of cache on each of {ranks} "
                f"rank(s), and {format_size(free)} is free: add ranks, raise cache_size (--cache-size), or choose "
                "cache_dtype (--cache-dtype) int8"
            ) from error

    def _stops(self, prompt: np.ndarray, asks: bool) -> set[int]:
        """If the same prompt is asked again, the model must be able to run its last token once more."""
        cache = self.cache
        total = len(prompt) - (asks and bool(cache.traits.recurrence))
        stops = cache.resuming.stops(cache.length, min(cache.matched, total), total)
        if stops and (end_of_text := common_prefix(prompt[:total], self._text_tokens())):
            stops.add(end_of_text)
        return stops

    def _text_tokens(self) -> np.ndarray:
        return np.empty(0, np.int32)

    def _prefill(self, prompt: np.ndarray, progress: Progress | None, asks: bool = False) -> Any:
        """Returns the last token's logits, or None if that was cached."""
        logits, progress = None, progress or (lambda cached, total: None)
        progress(self.cache.length, len(prompt))
        for logits in forward.prefill(self.cache, prompt[None], self._chunk_tokens, self._stops(prompt, asks)):
            self._broadcast_token(Sampler().choose(logits))  # This raises on NaN before the chunk is saved.
            self._keep(prompt, is_last=self.cache.length == len(prompt))
            progress(self.cache.length, len(prompt))
        return logits

    def _decode(self, logits: Any, count: int, sampler: Sampler, ends: set[int], prompt_number: int) -> Iterator[int]:
        cache = self.cache
        engine_device = cache.store.device if isinstance(cache.store, Engine) else "cpu"
        for remaining in reversed(range(count)):
            self.logits, chosen, step = logits, sampler.choose_on_device(logits, engine_device), self._step
            if remaining and isinstance(step, RunningAhead):
                own, logits = step.run_ahead(chosen)
            else:
                own, logits = chosen.item(), None
            token, agreed = self._broadcast_token(own)
            if logits is not None and (token in ends or not agreed):  # The step that is under way is not wanted.
                cache.truncate(cache.length - 1)
                logits = None
            length, is_last = cache.length, token in ends or not remaining
            if self._named:
                self._named.finish() if is_last else self._named.advance()
            yield token
            if is_last:
                return
            if (prompt_number, length) != (self._prompts, cache.length) or not self._step:
                raise InvalidRequest("the document has moved on to another prompt, or is closed: ask again")
            if logits is None:
                logits = self._step(token).clone()

    def _broadcast_token(self, token: int) -> tuple[int, bool]:
        """Returns rank 0's token on every rank, and whether all ranks chose it."""
        chosen = self.cache.ranks.gather(token)
        if NOT_FINITE in chosen:
            self.cache.reset()  # This raises the store's own error, if it has one.
            raise Error("the model's logits are not finite: in float16, try dtype (--dtype) bfloat16 or float32")
        return chosen[0], len(set(chosen)) == 1
