"""What a planned step remembers from one model step to the next."""

import itertools

import numpy as np

from ..api.geometry import MAX_TOKENS, shape_of
from ..api.tensors import Tensor
from ..cache.record import Record
from ..cache.sharing import Prefix, may_share, sharing_hints
from ..kernels.abi import PAGE_TOKENS
from ..signals import deferred
from .backend import Entries
from .captured import ENTRY

# These are 32-bit words of a `TableEntry`.
LOCAL_TOKENS, LENGTH, SIGNATURE, RESERVED, OWNER, SHARING = 5, 6, 9, 11, 12, 13


class Plan:
    """A batch of slots, each of which adds a fixed number of tokens. `vacant` stands in the empty ones.

    `table` has a `TableEntry` of abi.h for each slot and group of alike layers. While a sequence stays in its slot and
    within its pages, and no other call touches it, one addition brings its entries up to date.
    """

    def __init__(self, vacant: Record, tokens: list[int], gathers_heads: bool) -> None:
        self.gathers_heads = gathers_heads  # Only the decoding of a model with whole weights sets this.
        self.vacant, self.geometry, self.tokens = vacant, vacant.geometry, tokens
        self.shapes = vacant.geometry.shapes if gathers_heads else [shape_of(s.layout) for s in vacant.by_layer]
        self.starts = list(itertools.accumulate(tokens, initial=0))
        self.sequences: list[int | None] = [None] * len(tokens)
        self.records, self.lengths = [vacant] * len(tokens), [0] * len(tokens)
        self._valid_until = [-1] * len(tokens)  # Beyond this length a slot must be filled anew.
        self.table, self._growth = np.zeros((2, len(tokens), len(vacant.shards), ENTRY.size // 4), np.int32)
        self.is_open, self.ran_eagerly, self.signature = False, False, 0
        self.layers_run: set[int] = set()
        self.layers_captured: set[int] = set()
        self.captured_windows: dict[int, int] = {}
        self._hints: np.ndarray | None = None  # They say which pages the slots share, by slot and group of layers.
        self.captures_sharing = True  # Looking for shared pages takes two more kernels in each layer of a graph.
        self.entries: Entries | None = None  # Graphs read the table from here.
        self.captured_array: Tensor | None = None  # They run on the current stream of its library.

    def vacate_outdated(self, sequences: list[int | None]) -> list[int]:
        """Returns the slots that must be filled anew to hold these sequences."""
        columns = zip(sequences, self.sequences, self.records, self.lengths, self._valid_until, strict=True)
        slots = [
            slot
            for slot, (wanted, held, record, length, limit) in enumerate(columns)
            if wanted != held or length > limit or record.plan is not self
        ]
        for slot in slots:
            if self.records[slot].plan is self:
                self.records[slot].plan = None
            self._valid_until[slot] = -1
        return slots

    def fill(self, slot: int, sequence: int | None, record: Record, lasts: bool) -> None:
        """The record's new tokens have been admitted. Unless it `lasts`, the slot is filled anew for each step."""
        first, tokens, growth = record.shards[0], self.tokens[slot], self._growth[slot]
        length, limit = first.length, MAX_TOKENS
        growth[:] = 0
        if (sequence, length) != (self.sequences[slot], self.lengths[slot]):
            self._hints = None
        for group, shard in enumerate(record.shards[: len(growth)]):  # Only spilled layers make more, never in a graph.
            offset = (slot * len(growth) + group) * ENTRY.size
            ENTRY.pack_into(self.table.data, offset, *shard.fields(length), shard.blocks.stride, length + tokens, 0, 0)
            if record is not self.vacant:
                growth[group, LENGTH] = growth[group, RESERVED] = tokens
                growth[group, LOCAL_TOKENS] = tokens * shard.placement.holds(length // PAGE_TOKENS)
                limit = min(limit, shard.writable - tokens)
                if shard.placement.period > 1:  # The next page is another rank's.
                    limit = min(limit, length - length % PAGE_TOKENS + PAGE_TOKENS - 1)
        self.sequences[slot], self.records[slot], self.lengths[slot], record.plan = sequence, record, length, self
        self._valid_until[slot] = limit if lasts and not self.geometry.retain else -1

    def open(self) -> None:
        numbers = [-1 if sequence is None else sequence for sequence in self.sequences]
        self.signature = hash((*numbers, *self.lengths)) & 0x7FFFFFFF
        self.layers_run, self.ran_eagerly, self.is_open = set(), False, True
        if self.entries:
            self.table[..., SIGNATURE], self.table[..., OWNER] = self.signature, self.entries.owner
            if self._hints is None:
                self._hints = np.transpose([self._find_hints(group) for group in range(self.table.shape[1])])
            self.table[..., SHARING] = self._hints
            self.entries.write(self.table.tobytes())

    @property
    def shares_pages(self) -> bool:
        """Whether the open plan would gain from a graph that `captures_sharing`."""
        return self._hints is not None and bool(self._hints.any())

    def _find_hints(self, group: int) -> list[int]:
        shards, none = [record.shards[group] for record in self.records], [0] * len(self.records)
        if not may_share(shards, none):
            return none
        return sharing_hints(list(map(Prefix.of, shards, none, self.lengths)), shards[0].layout) or none

    def close(self) -> int | None:
        """Returns a layer that was not run, if there is one. If none was run eagerly, a replay is assumed."""
        self.is_open = False
        if self.entries:  # A replay outside of a plan must not write to the sequences.
            self.entries.clear()
        done = self.layers_run if self.ran_eagerly else self.layers_captured
        return None if len(done) == self.geometry.layers else min(set(range(self.geometry.layers)) - done)

    def abandon(self) -> None:
        self._valid_until = [-1] * len(self.tokens)
        with deferred():
            for shard in (shard for record in self.records for shard in record.shards):
                shard.release_beyond(max(shard.length, shard.reserved))

    def commit(self) -> None:
        table = self.table + self._growth
        lengths = table[:, 0, LENGTH].tolist()
        try:
            self._grow(table, lengths)
        except BaseException:  # After Ctrl-C the whole batch still grows. Deferring signals would cost every step.
            self._grow(table, lengths)
            raise

    def _grow(self, table: np.ndarray, lengths: list[int]) -> None:
        self.table, self.lengths, retain = table, lengths, self.geometry.retain
        for record, length in zip(self.records, lengths, strict=True):
            for shard in record.shards:
                shard.length = length
                if retain:
                    record.drop_old_tokens(shard)
