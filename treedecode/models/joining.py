"""Connects one rank's share of a model to those of an engine's other ranks."""

from typing import Any

from ..comm.shares import Share, shares_of
from ..engine.engine import Engine
from ..engine.partition import Partition
from .cut_model import cut_model
from .cuts import CutPlan
from .division import Division
from .sums import LargeSums


def cut_over_ranks(model: Any, plan: CutPlan, engine: Engine, layout: str, shares: list[Share]) -> None:
    """`model` is on the meta device. This is collective."""
    if shares[0].parts == 1:  # Where a node has a single rank, no other node's ranks can share a copy either.
        shares = shares_of("replicated", range(len(shares)), plan.kv_heads)
    partition = Partition(engine, layout, shares)
    cut_model(model, plan, partition.share, LargeSums(partition) if LargeSums.suit(partition) else partition.sum)
    model.partition, model.division = partition, Division(partition) if max(partition.copy_of_shard) else None
