"""The sequences of an engine, by number and by name."""

from typing import Any

from ..api.driver import Handle
from ..api.geometry import Geometry
from ..cache.placement import Placement
from ..cache.pool import Pool
from ..cache.record import Record
from ..cache.shard import Shard
from ..comm.mesh import Mesh
from ..errors import AlreadyExists, CacheFull, InvalidRequest, NotFound
from ..kernels.abi import STRIPES

MAX_SEQUENCES = 1 << 14
MAX_LAYERS_IN_ALL = 1 << 20


class Catalog:
    def __init__(self, pool: Pool, mesh: Mesh) -> None:
        self._pool, self.mesh = pool, mesh
        self.records: dict[int, Record] = {}
        self._numbers: dict[str, int] = {}
        self.next_number = self._layers = 0

    def check_room(self, names: list[str | None], layers: int) -> None:
        """Checks that the names are free, and that the store can take these sequences, with `layers` layers in all."""
        for name in names:
            if name in self._numbers:
                raise name_taken(name)
        if len(self.records) + len(names) > MAX_SEQUENCES or self._layers + layers > MAX_LAYERS_IN_ALL:
            raise CacheFull(
                f"a store holds at most {MAX_SEQUENCES} sequences, with {MAX_LAYERS_IN_ALL} layers in all: free some"
            )

    def new_record(
        self, geometry: Geometry, name: str | None, metadata: str, first_rank: int, mesh: Mesh | None = None
    ) -> Record:
        mesh = mesh or self.mesh
        ranks = mesh.shard_counts[0]
        if geometry.reproducible and mesh.has_spares:
            raise InvalidRequest("a reproducible sequence needs one kind of device, and this store has cpu_ranks")
        if geometry.reproducible and ranks > STRIPES:
            raise InvalidRequest(f"a reproducible sequence spans at most {STRIPES} ranks in a head group, not {ranks}")
        placement, shards = Placement(mesh, first_rank % ranks, geometry.reproducible), []
        for layers in geometry.alike_layers:
            layout = geometry.shapes[layers[0]].layout
            if layout.kv_heads % mesh.head_groups:
                raise InvalidRequest(
                    f"kv_heads must be a multiple of the store's {mesh.head_groups} head_groups, not {layout.kv_heads}"
                )
            shards.append(Shard(self._pool, layout.with_heads(layout.kv_heads // mesh.head_groups), placement, layers))
        return Record(geometry, shards, name, metadata)

    def add(self, record: Record) -> int:
        number = self.next_number
        self.next_number += 1
        self._layers += record.geometry.layers
        self.records[number] = record
        if record.name is not None:
            self._numbers[record.name] = number
        return number

    def get(self, number: int) -> Record:
        try:
            return self.records[number]
        except KeyError:
            raise freed() from None

    def handle(self, number: int) -> Handle:
        record = self.get(number)
        return Handle(number, record.visible, record.metadata)

    def number_of(self, name: str | None) -> int | None:
        return None if name is None else self._numbers.get(name)

    def find(self, name: str) -> int:
        if name not in self._numbers:
            raise NotFound(f"no sequence is named {name!r}: names() lists those that are, and create() makes one")
        return self._numbers[name]

    def names(self) -> list[str]:
        return sorted(self._numbers)

    def describe(self) -> list[dict[str, Any]]:
        return [self.records[self._numbers[name]].describe() for name in self.names()]

    def remove(self, number: int) -> Record:
        record = self.get(number)
        del self.records[number]
        self._layers -= record.geometry.layers
        if record.name is not None:
            del self._numbers[record.name]
        return record

    def clear(self) -> None:
        self.records.clear()
        self._numbers.clear()


def name_taken(name: str | None) -> AlreadyExists:
    return AlreadyExists(f"a sequence named {name!r} exists: open it, free it, or choose another name")


def freed() -> NotFound:
    return NotFound("the sequence has been freed: create or open another")
