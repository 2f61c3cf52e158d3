"""Decides which answers run, wait or pause. Every rank runs this on the same inputs, and so makes the same calls."""

import bisect
import contextlib
import itertools
from typing import Any

import numpy as np

from ...api.geometry import MAX_TOKENS
from ...errors import CacheFull
from ..greedy import NOT_FINITE
from ..padding import common_prefix
from .copies import upload
from .generation import Generation, priority_of
from .memory import Memory
from .messages import Cancel, Event, Failed, Generate, Logprobs, Order, Prefilled, Scored, Started, Token
from .reservations import Reservations
from .runner import Runner

NO_TOKEN_ALLOWED = -2  # Like NOT_FINITE, this stands in place of a chosen token.
FAILURES = {
    NOT_FINITE: "the model's logits are not finite: if it runs in float16, serve it with --dtype bfloat16 or float32",
    NO_TOKEN_ALLOWED: "the request's format, logit_bias or min_tokens allows no token, or the format is too complex",
}
WORTH_WAITING_TOKENS = 32  # A request waits for another's prefill if that spares it so many tokens.
MOST_CHUNKS = 4  # A step calls the model at most so often for prompts, since even a short call takes its time.
SHORT_TOKENS = 512  # Prompts with so few tokens left share a call.


class Scheduler:
    """A step is `accept`, `take`, `prefill`, `decode` and `run_ahead`, in this order. Their news is in `events`."""

    def __init__(self, runner: Runner, memory: Memory, most_running: int) -> None:
        self._runner, self._memory, self._most_running = runner, memory, most_running
        self.reservations = Reservations(runner, memory)
        self.waiting: list[Generation] = []  # These are in the order of arrival.
        self.decoding: list[Generation] = []  # The last step has left logits for these.
        self._ahead: list[Generation] = []  # The next step is already queued for these.
        self.events: list[Event] = []
        self.pauses = 0
        self._arrivals, self._turns = itertools.count(), itertools.count()

    @property
    def running(self) -> list[Generation]:
        return self.reservations.running

    def accept(self, tokens: list[int], logprobs: list[Logprobs | None] | None = None) -> None:
        """Takes the tokens that were chosen from the last step's logits."""
        decoded, self.decoding = self.decoding, []
        for generation, token, scores in zip(decoded, tokens, logprobs or [None] * len(tokens), strict=True):
            order = generation.order
            if generation.seq is None:  # Another choice of its request has failed.
                continue
            if token < 0:
                self._fail(generation, FAILURES[token], is_invalid=True, keep=token != NOT_FINITE)
                continue
            generation.generated.append(token)
            is_last = len(generation.generated) == order.max_tokens
            reason: Any = "stop" if token in order.stop_ids else "length" if is_last else None
            self.events.append(Token(order.id, generation.choice, token, reason, scores))
            if reason:
                self.reservations.release(generation)

    def take(self, orders: list[Order]) -> None:
        for order in orders:
            if isinstance(order, Generate):
                self.waiting.append(Generation(order, (next(self._arrivals), 0), np.frombuffer(order.prompt, np.int32)))
            else:
                self._cancel(order)
        self._admit()

    def free(self) -> None:
        """Drops every answer and every prefix."""
        for generation in list(self.running):
            self.reservations.release(generation, keep=False)
        while self._memory.index.evict(MAX_TOKENS):
            pass

    def _cancel(self, cancel: Cancel) -> None:
        def is_meant(generation: Generation) -> bool:
            return generation.order.id == cancel.id and cancel.choice in (None, generation.choice)

        self.waiting = [generation for generation in self.waiting if not is_meant(generation)]
        for generation in list(filter(is_meant, self.running)):
            self.reservations.release(generation)

    def _fail(self, generation: Generation, message: str, is_invalid: bool = False, keep: bool = True) -> None:
        self.events.append(Failed(generation.order.id, message, is_invalid))
        if generation.seq:
            self.reservations.release(generation, keep)
        self._cancel(Cancel(generation.order.id))

    def _admit(self) -> None:
        """Later requests may pass one that lacks room, but only so many that it cannot starve."""
        lacking: list[Generation] = []
        for generation in list(self.waiting) if len(self.running) < self._most_running else ():
            if len(self.running) == self._most_running or (lacking and lacking[0].overtaken >= self._most_running):
                break
            if generation not in self.waiting:  # Another choice of its request has failed.
                continue
            if generation.lacked_room_at == self.reservations.releases:
                lacking.append(generation)
            elif self._waits_for_a_prefill(generation):
                continue
            elif self._start(generation):
                for other in lacking:
                    other.overtaken += 1
            elif self.running or self._memory.will_have_room:
                generation.lacked_room_at = self.reservations.releases
                lacking.append(generation)
            else:
                self._fail_for_room(generation)

    def _fail_for_room(self, generation: Generation) -> None:
        self._fail(generation, "the cache is full of other clients' sequences: `treedecode status` lists them")

    def _waits_for_a_prefill(self, generation: Generation) -> bool:
        """Requests that arrive together with one new document prefill it once."""
        if generation.follows and generation.follows[0].seq and generation.follows[0].cached < generation.follows[1]:
            return True
        generation.follows, salt = None, generation.order.salt
        if ahead := [other for other in self.running if other.unprefilled and other.order.salt == salt]:
            tokens = generation.reusable()
            least = self._memory.index.shared(salt, tokens) + WORTH_WAITING_TOKENS
            for other in ahead:
                if (shared := common_prefix(tokens, other.tokens()[:-1])) >= max(least, other.cached + 1):
                    generation.follows = other, shared
                    other.stops |= {shared} if self._runner.resuming.uses_marks else set()
                    return True
        return False

    def _start(self, generation: Generation) -> bool:
        if not self.reservations.start(generation):
            return False
        self.waiting.remove(generation)
        if generation.reused is None and not generation.is_announced:
            generation.reused = generation.cached
            self.events.append(Started(generation.order.id))
        self._announce(generation)
        return True

    def _announce(self, generation: Generation) -> None:
        """Reports a prompt that is prefilled, and queues its other choices."""
        if generation.unprefilled or generation.is_announced:
            return
        order, generation.is_announced = generation.order, True
        self.events.append(Prefilled(order.id, generation.reused or 0))
        if not order.max_tokens:
            self.reservations.release(generation)
            return
        for choice in range(1, order.choices):
            sibling = Generation(order, (generation.priority[0], choice), generation.prompt, is_announced=True)
            bisect.insort(self.waiting, sibling, key=priority_of)

    def prefill(self, budget: float) -> float:
        """Spends about `budget`, in the units of `Runner.work`, and returns how much it has spent.

        Turns alternate between the prompt with the least left and the oldest, so that neither kind waits long.
        """
        spent = 0.0
        for _ in range(0 if any(each.seq for each in self._ahead) else MOST_CHUNKS):
            if spent > budget / 2 or not (pending := [each for each in self.running if each.unprefilled]):
                break
            generation = pending[0] if next(self._turns) % 2 else min(pending, key=lambda each: each.unprefilled)
            if len(batch := self._short_prompts(generation, pending, budget - spent)) > 1:
                spent += sum(self._runner.work(each.cached, each.unprefilled) for each in batch)
                for each, is_finite in zip(batch, self._runner.prefill_together(batch), strict=True):
                    self._after_chunk(each, is_finite)
                continue
            start = generation.cached
            wanted = start + self._runner.affordable(start, budget - spent)
            count = self._runner.resuming.chunk_end(start, wanted, generation.length - 1, generation.stops) - start
            if not self._move_windows(generation, count):
                break
            scores = self._runner.prefill(generation, count)
            spent += self._runner.work(start, generation.cached - start)
            if scores:  # After a pause it may have had to go back, and those tokens are scored already.
                if fresh := scores[generation.scored - start :]:
                    self.events.append(Scored(generation.order.id, fresh))
                generation.scored = max(generation.scored, generation.cached)
            self._after_chunk(generation, is_finite=scores is not None)
        return spent

    def _short_prompts(self, first: Generation, pending: list[Generation], budget: float) -> list[Generation]:
        """Returns the prompts that can be finished in one call of the model, beginning with `first`."""
        runner, batch, tokens = self._runner, list[Generation](), 0
        for each in dict.fromkeys([first, *pending]) if runner.can_pack else ():
            work, count = runner.work(each.cached, each.unprefilled), each.unprefilled
            if not each.is_scoring and work <= budget and count <= min(SHORT_TOKENS, runner.chunk_tokens - tokens):
                batch.append(each)
                budget, tokens = budget - work, tokens + count
            elif each is first:
                break
        return batch

    def _after_chunk(self, generation: Generation, is_finite: bool) -> None:
        if generation.seq is None:  # Another choice of its request has failed.
            return
        if not is_finite:
            self._fail(generation, FAILURES[NOT_FINITE], is_invalid=True, keep=False)
            return
        self.reservations.mark(generation, generation.cached in generation.stops)
        self.reservations.publish(generation)
        self._announce(generation)

    def _move_windows(self, generation: Generation, count: int) -> bool:
        """Returns whether the windowed layers have room for the next chunk."""
        while generation.seq and generation.seq.retain:
            if self.reservations.reserve_chunk(generation, count):
                break
            if not self._give_way():
                return False
        return generation.seq is not None

    def decode(self) -> Any:
        """Returns the logits for `decoding`, or None."""
        ahead, self._ahead = self._ahead, []
        rows = [row for row, generation in enumerate(ahead) if generation.seq]
        self.decoding = [ahead[row] for row in rows] or self._decode_now()
        for generation in self.decoding:
            generation.cached += 1
        logits = self._runner.logits
        if 0 < len(rows) < len(ahead):
            return logits[upload(np.array(rows), logits.device)]
        return logits if self.decoding else None

    def _decode_now(self) -> list[Generation]:
        while batch := [generation for generation in self.running if not generation.unprefilled]:
            if self.reservations.claim_step(lambda: self._runner.decode(batch)):
                return batch
            if not self._give_way():
                return self._decode_those_with_room(batch)
        return []

    def _decode_those_with_room(self, batch: list[Generation]) -> list[Generation]:
        with_room = []
        for generation in batch:
            assert generation.seq
            with contextlib.suppress(CacheFull):
                generation.seq.reserve(1)
                with_room.append(generation)
        with contextlib.suppress(CacheFull):
            if with_room:
                self._runner.decode(with_room)
            return with_room
        return []

    def run_ahead(self, chosen: Any) -> None:
        """If nobody is about to join the batch, queues its next step before the host knows the `chosen` tokens.

        The GPU then never waits for the host. An answer that turns out to have ended has had one step in vain.
        """
        goes_on = any(len(each.generated) + 1 < each.order.max_tokens for each in self.decoding)
        if self._runner.runs_ahead and goes_on and len(self.decoding) == len(self.running):
            with contextlib.suppress(CacheFull):  # The next `decode` makes room.
                self._runner.decode_ahead(self.decoding, chosen)
                self._ahead = self.decoding

    def _give_way(self) -> bool:
        """Pauses the latest answer, or fails a lone one. Returns False if it is better to wait for a save or a load."""
        is_alone = len(self.running) == 1
        if self._memory.is_saving or (is_alone and self._memory.is_loading):
            return False
        if is_alone:
            self._fail_for_room(self.running[0])
        else:
            self._pause(self.running[-1])
        return True

    def _pause(self, generation: Generation) -> None:
        """Its tokens stay in the index, so it resumes from whatever of them has not been evicted."""
        self.reservations.release(generation)
        generation.lacked_room_at = self.reservations.releases
        bisect.insort(self.waiting, generation, key=priority_of)
        self.pauses += 1
