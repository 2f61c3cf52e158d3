"""Gives answers their sequences and their room in the cache, and takes both back. The scheduler decides when."""

import bisect
import functools
from collections.abc import Callable

from ...api.sequence import Sequence
from ...kernels.abi import PAGE_TOKENS
from .generation import Generation, priority_of
from .memory import Memory
from .prefixes import Node
from .runner import Runner

HEADROOM_TOKENS = 1024


class Reservations:
    def __init__(self, runner: Runner, memory: Memory) -> None:
        self._runner, self._memory = runner, memory
        self.running: list[Generation] = []  # These hold room, and are in the order of arrival.
        self.releases = 0  # Whoever lacks room tries again once this has changed.

    def start(self, generation: Generation) -> bool:
        """Reserves the whole prompt, so that half-prefilled requests never hold the pages that each other needs."""
        node = self._memory.index.take(generation.order.salt, generation.reusable())
        runner, source, total = self._runner, node and node.longest(), generation.length - 1
        if source and source.seq and not runner.cache.traits.crosses_switch(source.held, total):
            seq, cached = source.seq.fork(), source.held
        else:
            seq, cached = runner.cache.new_sequence(), 0
        kept = self.kept() + ([node] if node else [])
        if not self._reserve(generation, seq, cached, min(total - cached + 1, runner.chunk_tokens), kept):
            seq.free()
            return False
        generation.seq, generation.cached, generation.node = seq, cached, node
        generation.stops = runner.resuming.stops(cached, node.length if node else 0, total)
        self.mark(generation, cached in generation.stops)
        bisect.insort(self.running, generation, key=priority_of)
        return True

    def reserve_chunk(self, generation: Generation, tokens: int) -> bool:
        """Windowed layers get their room for one chunk at a time."""
        assert generation.seq
        return self._reserve(generation, generation.seq, generation.cached, tokens, self.kept())

    def _reserve(self, generation: Generation, seq: Sequence, cached: int, at_once: int, kept: list[Node]) -> bool:
        missing = min(generation.length + PAGE_TOKENS, len(generation.prompt) + generation.order.max_tokens) - cached
        reserve, is_alone = functools.partial(seq.reserve, missing, at_once=at_once), self.running in ([], [generation])
        return self._claim(reserve, missing, kept, seq if is_alone else None)

    def claim_step(self, step: Callable[[], object]) -> bool:
        """Makes room until a decode step of the running answers succeeds, and returns whether it did."""
        return self._claim(step, 1, self.kept(), self.running[0].seq if len(self.running) == 1 else None)

    def _claim(self, take: Callable[[], object], tokens: int, kept: list[Node], lone: Sequence | None) -> bool:
        """A lone answer gets its room even at the cost of every prefix, and then of its own marks."""
        while not self._memory.claim(take, tokens, kept, at_any_cost=lone is not None):
            if not lone or self._memory.will_have_room or not self._runner.resuming.unmark_all(lone):
                return False
        return True

    def release(self, generation: Generation, keep: bool = True) -> None:
        """With `keep`, its tokens stay cached for other requests."""
        assert generation.seq
        if keep:
            if self._runner.resuming.states.has(generation.seq):  # The answer's next turn, or its rest, begins here.
                self.mark(generation, is_stop=True)
            self.publish(generation)
        self._runner.resuming.states.forget(generation.seq)
        generation.seq.free()
        generation.seq, generation.node, generation.cached = None, None, 0
        self.running.remove(generation)
        self.releases += 1

    def retry_waiting(self) -> None:
        """Call this when room may have been freed elsewhere."""
        self.releases += 1

    def mark(self, generation: Generation, is_stop: bool) -> None:
        """A mark only saves time, so nothing waits for its room."""
        seq, resuming = generation.seq, self._runner.resuming
        assert seq
        if resuming.is_due(seq, is_stop):
            self._memory.claim(lambda: resuming.mark(seq), 1, self.kept(), at_any_cost=False)

    def publish(self, generation: Generation) -> None:
        """Lets other requests reuse what a running answer has cached."""
        assert generation.seq
        tokens = generation.tokens()[: generation.cached]
        generation.node = self._memory.index.add(generation.order.salt, tokens, generation.seq)

    def prepare_for_checkpoint(self) -> None:
        """Nothing can be evicted while it is written, so the running answers first get some room to grow."""
        for generation in self.running:
            self.publish(generation)
        for generation in self.running:
            assert generation.seq
            wanted = min(len(generation.prompt) + generation.order.max_tokens - generation.cached, HEADROOM_TOKENS)
            reserve = functools.partial(generation.seq.reserve, wanted)
            self._memory.claim(reserve, wanted, self.kept(), at_any_cost=False)

    def kept(self) -> list[Node]:
        """Returns the prefixes that the running answers use."""
        return [generation.node for generation in self.running if generation.node]
