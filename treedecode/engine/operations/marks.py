"""Marks, which let a sequence go back although its layers drop old tokens or its model has a recurrent state."""

from ...api.driver import Handle
from ...api.geometry import MAX_TOKENS
from ...api.marks import MOST_MARKS, reach_of
from ...cache.record import Mark, Record
from ...errors import InvalidRequest, NotFound
from ..rank import Rank, bookkeeping, operation


class Marks(Rank):
    @bookkeeping
    def mark(self, sequences: list[int]) -> None:
        self.enter("mark")
        record, *states = self.records(sequences)
        length = record.shards[0].length
        if len(states) > 1 or any(state.marks for state in states):
            raise InvalidRequest("a mark takes at most one other sequence as its state, and that must have no marks")
        if any(shard.length != length for shard in record.shards):
            raise InvalidRequest("a mark needs layers of one length")
        replaced = [mark for mark in record.marks if mark.length == length]
        if len(record.marks) - len(replaced) >= MOST_MARKS:
            raise InvalidRequest(f"a sequence has at most {MOST_MARKS} marks: unmark one")
        forks = [shard.fork(length if record.retained(shard) else 0) for shard in record.shards]
        windows = Record(record.geometry, forks, None, "{}") if record.geometry.retain else None
        state = states[0].fork(MAX_TOKENS, None) if states else None
        record.unmark(replaced)
        record.marks.append(Mark(length, windows, state))

    @bookkeeping
    def unmark(self, sequence: int, length: int) -> None:
        self.enter("unmark")
        record = self.record(sequence)
        record.unmark([_mark_at(record, length)])

    @operation
    def marks(self, sequence: int) -> list[list[int]]:
        self.backend.enter(None)
        record = self.record(sequence)
        own = [min(shard.length for shard in record.shards), _reach(record)]
        return [*([mark.length, _reach(mark.windows)] for mark in record.marks), own]

    @bookkeeping
    def marked_state(self, sequence: int, length: int) -> Handle:
        self.enter("marked_state")
        if not (state := _mark_at(self.record(sequence), length).state):
            raise NotFound(f"the mark at {length} tokens has no state")
        self.catalog.check_room([None], state.geometry.layers)
        return self.catalog.handle(self.catalog.add(state.fork(MAX_TOKENS, None)))


def _mark_at(record: Record, length: int) -> Mark:
    if not (found := [mark for mark in record.marks if mark.length == length]):
        raise NotFound(f"the sequence has no mark at {length} tokens")
    return found[0]


def _reach(record: Record | None) -> int:
    return reach_of(record.geometry, [shard.kept_from for shard in record.by_layer]) if record else 0
