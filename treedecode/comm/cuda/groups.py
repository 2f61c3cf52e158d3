"""The groups of ranks as a GPU rank sees them."""

from ..host import HostGroup
from .group import GpuGroup, map_to_gpu, unmap_from_gpu
from .proxy import HostProxy
from .selection import choose_path


class GpuGroups:
    """`of` has a `GpuGroup` for each open group. One of a single rank has nothing to exchange, and is None."""

    def __init__(self, ranks: HostGroup, wanted: str, gpu_sharers: int) -> None:
        """`ranks` are all that have a GPU. If those cannot use peer memory, no other group tries it."""
        self._faults, self._wanted, self._sharers = ranks.faults, wanted, gpu_sharers
        failure = map_to_gpu(self._faults.memory)
        self._fault_addresses = failure, failure + self._faults.outcome_address - self._faults.failure_address
        self.of: dict[HostGroup, GpuGroup | None] = {}
        self.proxy = HostProxy(self._fault_addresses, ranks.topology.timeout)
        self.path = self.open(ranks) or ("none", "there is one rank")
        self._wanted = wanted if self.path[0] == "peer" else "host"

    def open(self, host: HostGroup, has_spares: bool = False) -> tuple[str, str] | None:
        """This is collective. Returns the path of a group that is new and has several ranks, and the reason for it."""
        if host in self.of:
            return None
        self.of[host] = group = GpuGroup(host, self.proxy) if host.size > 1 else None
        wanted = "host" if has_spares else self._wanted
        return choose_path(group, wanted, self._sharers, self._fault_addresses) if group else None

    def close(self) -> None:
        for group in filter(None, reversed(self.of.values())):
            group.close()
        self.of.clear()
        self.proxy.close()
        unmap_from_gpu(self._faults.failure_address)
