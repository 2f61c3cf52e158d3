"""The groups of ranks that a mesh needs for its collectives."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from .faults import Faults
from .host import HostGroup
from .mesh import Mesh
from .topology import Topology

Group = TypeVar("Group")


class Axes(Generic[Group]):
    """`shards` are the ranks of this head group, which merge their states. `ranks` are those of all head groups."""

    def __init__(self, shards: Group, ranks: Group) -> None:
        self.shards, self.ranks = shards, ranks


class Groups:
    """Opening a group is collective. Groups with the same members are one object."""

    def __init__(self, topology: Topology) -> None:
        self.topology, self.faults = topology, Faults(topology)
        self._opened = {(0,) * topology.size: HostGroup(topology, self.faults)}

    def axes(self, mesh: Mesh, mixed: bool) -> Axes[HostGroup]:
        """With `mixed`, main and spare ranks are in the same groups. Otherwise each kind keeps to itself."""
        kinds = [spare and not mixed for spare in mesh.spare_of]
        return Axes(self.split(zip(mesh.head_group_of, kinds, strict=True)), self.split(kinds))

    def split(self, colors: Iterable[Hashable]) -> HostGroup:
        """Returns the group of the ranks that have this rank's color."""
        numbers: dict[Hashable, int] = {}
        partition = tuple(numbers.setdefault(color, len(numbers)) for color in colors)
        if partition not in self._opened:
            part = self.topology.split(partition[self.topology.rank])
            self._opened[partition] = self.topology.together(lambda: HostGroup(part, self.faults))
        return self._opened[partition]

    @property
    def seconds(self) -> float:
        return sum(group.seconds for group in self._opened.values())

    @property
    def sent_bytes(self) -> int:
        return sum(group.sent_bytes for group in self._opened.values())

    def close(self) -> None:
        for group in reversed(self._opened.values()):
            group.topology.close()
