"""Arranges the ranks on two axes: groups of heads, and within each group the shards of the sequence."""

from collections.abc import Sequence


class Mesh:
    """A rank holds the keys of its own heads only. It merges states with the other shards of its head group.

    Spare ranks run on CPUs and take the pages that the main ranks have no room for.
    """

    def __init__(self, rank: int, head_group_of: Sequence[int], spare_of: Sequence[bool]) -> None:
        self.head_group_of, self.spare_of = tuple(head_group_of), tuple(spare_of)
        self.head_groups, self.head_group = max(head_group_of) + 1, head_group_of[rank]
        self.is_spare, self.has_spares = spare_of[rank], any(spare_of)
        places = list(zip(head_group_of, spare_of, strict=True))
        self.shard = places[:rank].count(places[rank])
        self.leads_group = self.shard == 0 and not self.is_spare
        # A head group has this many main ranks and, if there are any, this many spare ones.
        self.shard_counts = tuple(places.count((self.head_group, spare)) for spare in sorted(set(spare_of)))

    @classmethod
    def even(cls, rank: int, head_groups: int, spare_of: Sequence[bool]) -> "Mesh":
        """Gives each head group an equal run of the main ranks, and one of the spare ranks."""
        places = [(spare_of[:other].count(spare), spare_of.count(spare)) for other, spare in enumerate(spare_of)]
        return cls(rank, [place * head_groups // count for place, count in places], spare_of)

    def heads(self, count: int) -> slice:
        """Returns which of `count` heads belong to this rank."""
        own = count // self.head_groups
        return slice(self.head_group * own, (self.head_group + 1) * own)
