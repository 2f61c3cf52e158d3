"""Answers a list of questions through the scheduler. Every rank runs this loop, and gets rank 0's tokens."""

import collections
import math
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...engine.engine import Engine
from ...errors import InvalidRequest
from ...questions.question import MAX_NEW_TOKENS, Answer, Question
from ..answer_text import AnswerText, end_tokens
from ..cache import ShardedCache
from ..decode_step import captured_state
from ..position_limit import check_position_limit
from ..prompter import Prompter
from .memory import Memory
from .messages import Cancel, Failed, Generate, Order, Prefilled, Token, sampling_of
from .runner import Runner
from .sampling import Sampler
from .scheduler import Scheduler

MOST_RUNNING = 64


@dataclass
class Asked:
    question: Question
    prompt: np.ndarray
    open: dict[int, AnswerText] = field(default_factory=dict)  # The key of both is the number of the sample.
    ended: dict[int, Answer] = field(default_factory=dict)


class Batch:
    """It keeps its graphs from one list of questions to the next."""

    def __init__(
        self, cache: ShardedCache, engine: Engine, tokenizer: Any, slots: int, chunk_tokens: int, graph: bool
    ) -> None:
        self._cache, self._tokenizer, self._slots = cache, tokenizer, slots
        self._runner = Runner(cache.empty_twin(), engine, chunk_tokens)
        if graph:
            self._runner.prepare_steps(slots)
        self._runner.warm_up(1)
        self._made_for, self._ends = captured_state(self._runner.cache), end_tokens(cache.model, tokenizer)

    def suits(self, slots: int) -> bool:
        has_changed = self._made_for != captured_state(self._cache)
        return slots <= self._slots and not any(self._cache.ranks.gather(has_changed))

    def free(self) -> None:
        self._runner.cache.free()

    def answer(
        self, questions: list[Question], prompter: Prompter, limit: int | None, on_step: Callable[[], None]
    ) -> Iterator[tuple[Question, list[Answer]]]:
        """The cache holds the tokens of `prompter`. Yields each question with its samples as it ends."""
        ranks, memory = self._cache.ranks, Memory(self._runner.cache, self._runner.chunk_tokens)
        sampler = Sampler(engine_device=self._runner.engine.device)
        scheduler, waiting = Scheduler(self._runner, memory, self._slots), collections.deque(enumerate(questions))
        asked, seed = dict[int, Asked](), ranks.broadcast(secrets.randbits(63))
        try:
            while waiting or asked:
                scheduler.accept(ranks.broadcast(sampler.finish()[0]))
                orders: list[Order] = []
                for number in self._read_events(scheduler, asked, orders):
                    ended = asked.pop(number)
                    yield ended.question, [ended.ended[sample] for sample in sorted(ended.ended)]
                while waiting and len(asked) < self._slots:
                    number, question = waiting.popleft()
                    try:
                        prompt = prompter.encode(question.messages)
                        orders.append(self._order(number, question, prompt, seed, limit, memory.capacity_tokens))
                    except InvalidRequest as error:
                        yield question, [Answer(error=str(error))] * question.samples
                        continue
                    asked[number] = Asked(question, prompt)
                    # Eviction cannot free the document's pages, so it must not make the scheduler forget them.
                    memory.index.add("", prompter.tokens, self._cache.sequences[0])
                scheduler.take(orders)
                scheduler.prefill(math.inf)
                if (logits := scheduler.decode()) is not None:
                    scheduler.run_ahead(None if ranks.rank else sampler.start(scheduler.decoding, logits))
                on_step()
        except BaseException:
            if ranks.size == 1:  # Freeing is collective, and the other ranks may not have failed.
                scheduler.free()
            raise
        scheduler.free()

    def _order(
        self, number: int, question: Question, prompt: np.ndarray, seed: int, limit: int | None, capacity: int
    ) -> Generate:
        fields, vocabulary = question.fields, self._runner.vocabulary
        count, stops = fields.get("max_tokens", MAX_NEW_TOKENS), fields.get("stop_token_ids", [])
        check_position_limit(self._cache.model.config, len(prompt), count, limit)
        if len(prompt) + count > capacity:
            raise InvalidRequest(f"it needs {len(prompt) + count} tokens, and the cache holds {capacity}")
        if not len(prompt):
            raise InvalidRequest("its prompt has no tokens")
        if not all(0 <= int(token) < vocabulary for token in (prompt.max(), *stops, *fields.get("logit_bias", ()))):
            raise InvalidRequest(f"every token id must lie between 0 and {vocabulary - 1}")
        settings = {"seed": seed + number} | fields | {"temperature": question.temperature}
        return Generate(
            id=number,
            prompt=prompt.tobytes(),
            max_tokens=count,
            sampling=sampling_of(settings, vocabulary),
            stop_ids=sorted({*stops, *([] if fields.get("ignore_eos") else self._ends)}),
            min_tokens=fields.get("min_tokens", 0),
            choices=question.samples,
        )

    def _read_events(self, scheduler: Scheduler, asked: dict[int, Asked], orders: list[Order]) -> list[int]:
        """Returns the questions that have ended. A stop string adds a cancellation to `orders`."""
        events, scheduler.events = scheduler.events, []
        for event in events:
            if event.id is None or not (own := asked.get(event.id)):
                continue
            fields, samples = own.question.fields, range(own.question.samples)
            if isinstance(event, Prefilled):
                described = self._tokenizer, own.prompt, event.cached_tokens, fields.get("stop", [])
                own.open = {sample: AnswerText(*described, None, fields.get("min_tokens", 0)) for sample in samples}
            elif isinstance(event, Failed):
                own.open, own.ended = {}, {sample: Answer(error=event.message) for sample in samples}
            elif isinstance(event, Token) and (text := own.open.get(event.choice)):
                has_stopped = text.add(event.token, event.finish_reason == "stop")
                if has_stopped or event.finish_reason:
                    own.ended[event.choice] = own.open.pop(event.choice).finish()
                    orders += [] if event.finish_reason else [Cancel(event.id, event.choice)]
        return [number for number, own in asked.items() if len(own.ended) == own.question.samples]
