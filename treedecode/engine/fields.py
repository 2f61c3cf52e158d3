"""Turns a step into the fields of the structures in abi.h."""

import operator
from collections.abc import Callable
from typing import Any

from ..api.masking import Masking
from ..api.options import DEFAULTS
from ..api.tensors import Tensor
from ..cache.shard import Shard
from ..kernels import abi
from .step import NO_ENTRY, Slot, Step

Fields = tuple[Any, ...]
Locate = Callable[[Any], Fields]  # Gives the `Array` at which a kernel finds a tensor.
in_place: Locate = operator.attrgetter("fields")
NO_VARIANT = (0, 0, *abi.NO_VECTOR, *abi.NO_VECTOR)


def step_fields(pool: int, step: Step) -> Fields:
    layout, options, call = step.layout, step.options, (step.signature, len(step.slots))
    shape = pool, layout.kv_heads, step.heads, layout.head_dim, layout.value_dim
    if options is DEFAULTS:
        return *shape, layout.head_dim**-0.5, True, *call, *NO_VARIANT
    scale = layout.head_dim**-0.5 if options.scale is None else options.scale
    alibi = options.alibi.fields if options.alibi else abi.NO_VECTOR
    sinks = options.sinks.fields if options.sinks and step.slots[0].shard.placement.has_sinks else abi.NO_VECTOR
    return *shape, scale, options.causal, *call, options.window or 0, options.softcap or 0, *alibi, *sinks


def work_fields(slots: list[Slot], locate: Locate = in_place) -> list[Fields]:
    works, first_row = [], 0
    for slot in slots:
        work = slot.work
        queries, heads, _ = work.q.shape
        new = abi.NO_ARRAY * 2 if work.k is None else locate(work.k) + locate(work.v)
        counts = queries, 0 if work.k is None else work.k.shape[0], work.later or 0, first_row
        works.append((*slot.shard.fields(slot.length, slot.row), *slot.entry, *locate(work.q), *new, *counts))
        first_row += queries * heads
    return works


def store_fields(
    pool: int, shard: Shard, row: int, length: int, k: Tensor, v: Tensor, locate: Locate = in_place
) -> tuple[Fields, Fields]:
    """Returns a `Step` and a `Work` that have no queries."""
    layout = shard.layout
    step = pool, layout.kv_heads, 0, layout.head_dim, layout.value_dim, 0, True, 0, 1, *NO_VARIANT
    return step, (*shard.fields(length, row), *NO_ENTRY, *abi.NO_ARRAY, *locate(k), *locate(v), 0, k.shape[0], 0, 0)


def masking_fields(masking: Masking) -> Fields:
    mask, blocks = abi.NO_ARRAY, abi.NO_ARRAY
    if masking.mask:
        address, by_token, by_head, by_key, dtype = masking.mask.fields
        mask = address, by_token, by_head if masking.mask.shape[1] > 1 else 0, by_key, dtype
    if masking.blocks:
        address, by_row, by_column, dtype = masking.blocks.fields
        blocks = address, by_row, 0, by_column, dtype
    depths = masking.depths.fields if masking.depths else abi.NO_VECTOR
    return *mask, *blocks, *depths, masking.mask.shape[2] if masking.mask else 0, masking.block_size, masking.earlier, 0
