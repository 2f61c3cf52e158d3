"""Loads a stored document for the requests that begin with it. They wait meanwhile, and the other answers go on."""

import logging
from collections.abc import Generator
from typing import Any

import numpy as np

from ..api.sequence import Sequence
from ..engine.engine import Engine, rank_of
from ..errors import CacheFull, InvalidRequest, SnapshotError
from ..kernels.abi import PAGE_TOKENS
from ..snapshot.library import Stored
from ..snapshot.transfer import Transfer
from ..transformers.batching.memory import Memory
from ..transformers.batching.messages import Cancel, Generate, Order
from ..transformers.batching.scheduler import Scheduler
from ..transformers.cache import ShardedCache
from ..transformers.named_document import mismatch, usable_tokens
from ..transformers.prefix_hashes import shared_tokens
from ..transformers.spot_check import why_not_batched

log = logging.getLogger(__name__)
PATIENCE_SECONDS = 0.002
LEAST_GAIN = 1 / 16  # Loading reads the cached beginning again, so it must spare this share of its tokens.
Work = Generator[None, None, Any]  # It yields wherever a step of the model may come between.


class StoredDocuments:
    """Every rank makes the same calls."""

    def __init__(self, engine: Engine, cache: ShardedCache, memory: Memory, scheduler: Scheduler) -> None:
        self._engine, self._core, self._cache = engine, rank_of(engine), cache
        self._memory, self._scheduler = memory, scheduler
        self._held: list[Generate] = []
        self._ready: list[Order] = []
        self._work: Work | None = None
        self._unusable: set[tuple[str, str]] = set()  # Each is a name and the stem of its files.

    @property
    def is_busy(self) -> bool:
        return bool(self._held or self._work)

    def admit(self, orders: list[Order]) -> list[Order]:
        """Returns the orders that the scheduler is to take now."""
        self._ready = []
        for order in orders:
            if isinstance(order, Generate) and self._would_load(order):
                self._held.append(order)
                continue
            if isinstance(order, Cancel) and order.choice is None:
                self._held = [held for held in self._held if held.id != order.id]
            self._ready.append(order)
        if self.is_busy:
            self._work = self._work or self._serve_held()
            if next(self._work, StopIteration):
                self._work = None
        return self._ready

    def _serve_held(self) -> Work:
        """A load goes on if its request is cancelled, so that a retry finds the document."""
        while self._held:
            order = self._held[0]
            for name, shared in order.documents:
                if self._pays(order, shared):
                    yield from self._try_to_load(order, name)
            waited, self._held = self._held, []
            for held in waited:
                is_done = held is order or not self._would_load(held)
                (self._ready if is_done else self._held).append(held)

    def _would_load(self, order: Generate) -> bool:
        return any(self._pays(order, shared) for _, shared in order.documents)

    def _pays(self, order: Generate, shared: int) -> bool:
        cached = self._memory.index.shared(order.salt, np.frombuffer(order.prompt, np.int32))
        return shared - cached >= max(PAGE_TOKENS, LEAST_GAIN * shared)

    def _try_to_load(self, order: Generate, name: str) -> Work:
        documents, tokens, problem = self._core.storage.documents, np.frombuffer(order.prompt, np.int32)[:-1], None
        assert documents
        try:
            stored = yield from self._until_done(Transfer(documents.find(name), self._core.topology.gather))
            if not stored:
                return
            shared = usable_tokens(self._cache, stored, shared_tokens(stored.document, tokens), len(tokens))
            if not self._pays(order, shared):
                return
            if (version := (name, stored.entry.layers[0].runs[-1].stem)) in self._unusable:
                return
            problem = mismatch(self._cache, stored.document, stored.entry.geometry.dtype)
            if problem := problem or (yield from self._load(order, stored, tokens[:shared])):
                self._unusable.add(version)
        except (SnapshotError, InvalidRequest, CacheFull) as error:
            problem = f"cannot be loaded ({error})"
        if problem and self._cache.ranks.rank == 0:
            log.warning("the stored document %r %s, so a prompt that begins with it is prefilled", name, problem)

    def _load(self, order: Generate, stored: Stored, tokens: np.ndarray) -> Work:
        """Returns why the document is of no use, if it is not."""
        core, cache, partition, reserved = self._core, self._cache, self._cache.partition, self._scheduler.reservations
        begun: list[Transfer] = []

        def begin() -> None:
            assert core.storage.documents
            steps = core.storage.documents.load(stored, partition.mesh if partition else None, len(tokens))
            begun.append(Transfer(steps, core.topology.gather))

        while not self._memory.claim(begin, len(tokens), reserved.kept(), at_any_cost=not reserved.running):
            if not (reserved.running or self._memory.is_saving):
                raise CacheFull("the cache is full of other clients' sequences")
            releases = reserved.releases
            while reserved.releases == releases:
                yield
            if all(held is not order for held in self._held):
                return None
        self._memory.is_loading = True
        try:
            number = yield from self._until_done(begun[0])
        finally:
            self._memory.is_loading = False
            reserved.retry_waiting()
        seq = Sequence(core, self._engine._lock, core.catalog.handle(number), None)
        try:
            seq = partition.adopt(seq) if partition else seq
            if not (problem := why_not_batched(cache, seq, tokens)):
                self._memory.index.add(order.salt, tokens, seq)
                if cache.ranks.rank == 0:
                    log.info("loaded %d tokens of the stored document %r", len(tokens), stored.name)
        finally:
            seq.free()
        return problem

    def _until_done(self, transfer: Transfer) -> Work:
        self._core.side_transfer = transfer
        while not transfer.advance(0 if self._scheduler.running else PATIENCE_SECONDS):
            yield
        return transfer.result
