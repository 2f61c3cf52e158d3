"""The sequences of an engine, by number and by name."""

from dataclasses import dataclass

from ..api.geometry import Geometry
from ..cache.shard import Shard
from ..errors import AlreadyExists, NotFound
from .backend import LiveShards


@dataclass(eq=False)
class Record:
    geometry: Geometry
    shards: list[Shard]  # by layer
    name: str | None
    reservation: int = 0  # the tokens that `reserve` was last asked for
    live: LiveShards | None = None  # once a graph has captured it

    def drop_old_tokens(self, layer: int) -> None:
        if self.geometry.retain and (tokens := self.geometry.retain[layer]):
            self.shards[layer].keep_last(tokens)


class Catalog:
    def __init__(self) -> None:
        self.records: dict[int, Record] = {}
        self._numbers: dict[str, int] = {}
        self.next_number = 0

    def check_unused(self, name: str | None) -> None:
        if name in self._numbers:
            raise AlreadyExists(f"a sequence named {name!r} exists: open it, free it, or choose another name")

    def add(self, record: Record) -> int:
        number = self.next_number
        self.next_number += 1
        self.records[number] = record
        if record.name is not None:
            self._numbers[record.name] = number
        return number

    def get(self, number: int) -> Record:
        try:
            return self.records[number]
        except KeyError:
            raise freed() from None

    def find(self, name: str) -> int:
        if name not in self._numbers:
            raise NotFound(f"no sequence is named {name!r}: names() lists those that are, and create() makes one")
        return self._numbers[name]

    def names(self) -> list[str]:
        return sorted(self._numbers)

    def remove(self, number: int) -> Record:
        record = self.get(number)
        del self.records[number]
        if record.name is not None:
            del self._numbers[record.name]
        return record


def freed() -> NotFound:
    return NotFound("the sequence has been freed: create or open another")
