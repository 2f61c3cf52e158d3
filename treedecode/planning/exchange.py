"""Predicts the time of a merge or a sum."""

import math
from typing import NamedTuple

from .profile import Profile


class Exchange(NamedTuple):
    """A merge or a sum among `ranks` that lie on `nodes`. For each token, a node sends messages of `size` bytes."""

    profile: Profile
    ranks: int
    nodes: int
    size: int

    def seconds(self) -> float:
        """The time for one token, which is mostly latency."""
        profile = self.profile
        rounds = math.floor(math.log2(self.nodes)) + 2 * (self.nodes.bit_count() > 1)
        hop = 1e-6 * profile.network_microseconds + self.size / (1e9 * profile.network_gb_per_s)
        node_rounds = (self.ranks > self.nodes) + (0 < profile.peer_group_size < self.ranks / self.nodes)
        return 1e-6 * node_rounds * profile.node_microseconds + rounds * hop

    def bulk_seconds(self, rank_size: int) -> float:
        """The time for each token of a long chunk, which is all bandwidth. A rank has `rank_size` bytes for each."""
        profile = self.profile
        within = (1 - self.nodes / self.ranks) * rank_size / (profile.node_gb_per_s or profile.network_gb_per_s)
        between = (1 - 1 / self.nodes) * self.size / profile.network_gb_per_s
        return 2e-9 * (within + between)
