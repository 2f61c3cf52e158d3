"""The sequences whose own `decode` or `attend` is in a CUDA graph. Replays advance their lengths on the GPU."""

import struct
from collections.abc import Iterable

from ..cache.record import Record
from ..errors import CacheFull
from ..kernels import abi
from .backend import Backend, Entries

ENTRY = struct.Struct(abi.TABLE_ENTRY)
LENGTH_FIELD, FAILED_FIELD = 4, 6


class CapturedSequences:
    """A call first pulls the lengths of its sequences from the GPU, and in the end pushes their new state back."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.entries: dict[Record, Entries] = {}  # Each layer has one entry.
        self.pulled: list[Record] = []

    def entry(self, record: Record, layer: int) -> tuple[int, int, int]:
        """Returns the `entry` of a `Slot` that is being captured."""
        if record not in self.entries:
            self.entries[record] = self._backend.new_entries(len(record.rows), lambda owner: _pack(record, owner))
        return self.entries[record].address + layer * ENTRY.size, 0, self.entries[record].owner

    def pull(self, records: Iterable[Record], report_failure: bool = True) -> None:
        wanted = [record for record in records if record in self.entries and record not in self.pulled]
        if not wanted:
            return
        self._backend.wait_for_replays()
        copies, failed = [self.entries[record].fetch() for record in wanted], False
        self._backend.memory.synchronize()
        for record, packed in zip(wanted, copies, strict=True):
            for shard, entry in zip(record.split(), ENTRY.iter_unpack(packed.data), strict=True):
                shard.length, failed = entry[LENGTH_FIELD], failed or entry[FAILED_FIELD]
        self.pulled += wanted
        if failed and report_failure:
            raise CacheFull(
                "a graph replay went past the sequence's reservation, or back to dropped tokens; it stored nothing "
                "and yielded NaN, as did any after it. Call reserve() and replay them"
            )

    def push(self) -> None:
        while self.pulled:
            if entries := self.entries.get(record := self.pulled.pop()):
                entries.write(_pack(record, entries.owner))
        self._backend.memory.synchronize()  # A replay on any stream may follow.

    def forget(self, record: Record) -> None:
        if entries := self.entries.pop(record, None):
            self._backend.wait_for_replays()
            entries.clear()
            self._backend.memory.synchronize()
            entries.release()


def _pack(record: Record, owner: int) -> bytes:
    layers = zip(record.by_layer, record.rows, strict=True)
    return b"".join(ENTRY.pack(*shard.fields(shard.length, row), 0, shard.reserved, owner, 0) for shard, row in layers)
