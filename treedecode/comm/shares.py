"""Decides which ranks share a copy of a model's weights, and which part of it each one holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

LAYOUTS = ("node", "all", "replicated")


def _part_of(size: int, part: int, parts: int, unit: int) -> range:
    units = -(-size // unit)
    return range(*(min(min(index, parts) * units // parts * unit, size) for index in (part, part + 1)))


@dataclass(frozen=True)
class Share:
    """One rank's place in a copy of the weights, which is cut into `parts`.

    All copies are cut alike, so that they compute the same bits. On a node that is larger than the smallest, some
    ranks therefore have a `part` beyond `parts`. They hold their head group's attention weights, and empty slices of
    everything else that is cut.
    """

    copy: int = 0
    part: int = 0
    parts: int = 1
    head_group: int = 0
    head_groups: int = 1
    group_part: int = 0  # This is its place among the copy's ranks that have the same heads.

    def of_heads(self, size: int) -> range:
        """Returns this rank's indices along an axis that runs over all heads."""
        return _part_of(size, self.head_group, self.head_groups, size // self.head_groups)

    def of_own_heads(self, size: int, unit: int = 8) -> range:
        """Divides an axis that runs over this rank's heads only, among the ranks that have those heads."""
        return _part_of(size, self.group_part, self.parts // self.head_groups, unit)

    def of_width(self, size: int, unit: int = 8) -> range:
        """Divides an axis among all parts, at multiples of `unit`."""
        return _part_of(size, self.part, self.parts, unit)


def shares_of(layout: str, node_of: Sequence[int], kv_heads: int) -> list[Share]:
    """Returns each rank's share. `kv_heads` is 1 if the model's attention cannot be cut by heads."""
    copy_of = {"node": node_of, "all": [0] * len(node_of), "replicated": range(len(node_of))}[layout]
    sizes = [list(copy_of).count(copy) for copy in set(copy_of)]
    parts, groups, shares = min(sizes), math.gcd(kv_heads, *sizes), []
    for rank, copy in enumerate(copy_of):
        part = list(copy_of[:rank]).count(copy)
        group, group_part = divmod(part, parts // groups) if part < parts else divmod(part, groups)[::-1]
        shares.append(Share(copy, part, parts, group, groups, group_part))
    return shares
