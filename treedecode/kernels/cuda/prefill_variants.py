"""Chooses the compile-time shapes of the kernels for many query rows, and their tasks. All was measured on H100s."""

import functools
from typing import NamedTuple

from ..abi import PAGE_TOKENS, WIDE_DIM
from ..layout import Layout, divide_up
from .variants import NO_HOOKS, Gpu, Hooks

LINE_DIMS, LINE_BYTES = 64, 128  # wgmma reads its matrices in such lines.
STATIC_SHARED_BYTES = 1 << 10, 3 << 10  # The barriers and the steps' descriptions take this, without and with scales.
OTHER_REGISTERS = 32  # A thread needs so many beside its sums, scores, weights and queries.
RING_BYTES = 128 << 10  # With more in flight, some SMs get ahead and the last one ends later.
TASK_COST_BYTES = 192 << 10  # Starting and ending a task takes as long as attending to this much.
L2_BYTES = 24 << 20  # So much of the cache can stay in L2 while all SMs read it.


class PrefillVariant(NamedTuple):
    source: str
    function: str
    shape: dict[str, int]
    threads: int
    shared_bytes: int

    @property
    def block_rows(self) -> int:
        return self.shape["block_rows"]


def has_prefill(layout: Layout, gpu: Gpu) -> bool:
    """Of the layouts that use tensor cores, only Hopper prefills the wide ones."""
    return gpu.arch == 90 or max(layout.stored_dims) <= WIDE_DIM


def choose_prefill(layout: Layout, gpu: Gpu, hooks: Hooks = NO_HOOKS) -> PrefillVariant:
    if gpu.arch == 90:
        return _choose_wgmma(layout, gpu, hooks)
    key_dim, value_dim = layout.stored_dims
    keys_per_step = 64 if key_dim + value_dim <= 320 else 32
    stage_bytes = keys_per_step * (2 * (key_dim + value_dim + 16) + 4)
    shape = {"block_rows": 128, "keys_per_step": keys_per_step}
    return PrefillVariant("prefill_mma.cu", "prefill", shape, 256, 2 * stage_bytes)


def _choose_wgmma(layout: Layout, gpu: Gpu, hooks: Hooks) -> PrefillVariant:
    """Takes the longest step that fits the registers, and of which two fit the shared memory."""
    (key_dim, value_dim), is_wide = layout.stored_dims, max(layout.stored_dims) > WIDE_DIM
    key_lines, value_lines = (divide_up(dim, LINE_DIMS) for dim in layout.stored_dims)
    # With few dims the softmax takes longer than the products, and a third group has time for its own.
    is_light = not (layout.quantized or hooks.softcap or hooks.alibi or hooks.has_maskings)
    groups = 3 if is_light and max(layout.stored_dims) <= LINE_DIMS else 2
    producers, producer_registers = (2, 56) if layout.quantized else (1, 32 if groups == 3 else 40)
    spare_registers = (512 - producers * producer_registers) // groups // 8 * 8 - OTHER_REGISTERS
    lines, block_rows, sums = key_lines + value_lines, 64 * groups, value_dim // 2
    if is_wide:
        value_lines += value_lines % 2
        one_ring = layout.values_in_keys and not layout.quantized
        lines = max(key_lines, value_lines) if one_ring else key_lines + value_lines
        block_rows, sums = 64, value_lines * LINE_DIMS // 4
    for keys in (64, 32) if is_wide else (128, 96, 80, 64, 48):
        registers, stage_bytes = sums + 3 * keys // 4, lines * keys * LINE_BYTES
        shared_queries = is_wide or registers + key_dim // 4 > spare_registers
        other_bytes = shared_queries * key_lines * block_rows * LINE_BYTES + is_wide * 128 * (keys + 8)
        room = gpu.shared_bytes - STATIC_SHARED_BYTES[layout.quantized] - other_bytes
        if registers <= spare_registers and 2 * stage_bytes <= room:
            break
    if layout.quantized and shared_queries and registers <= spare_registers - 8 and not is_wide:
        producer_registers += 8  # Otherwise the producers spill while they widen a step.
    stages = min(room // stage_bytes, max(RING_BYTES // stage_bytes, 2 + layout.quantized), 4)
    shape = {"block_rows": block_rows, "groups": groups, "keys_per_step": keys, "shared_queries": shared_queries}
    shape |= {"producer_registers": producer_registers, "stages": stages}
    threads = 128 * (producers + groups)
    return PrefillVariant("prefill_wgmma.cu", "prefill", shape, threads, other_bytes + stages * stage_bytes)


def choose_weights(layout: Layout) -> PrefillVariant:
    key_dim, block_rows = layout.stored_dims[0], 128
    keys_per_step = 64 if key_dim <= 128 else 32
    shared_bytes = 2 * keys_per_step * (2 * (key_dim + 8) + 4) + block_rows * (4 * (keys_per_step + 8) + 8)
    shape = {"block_rows": block_rows, "keys_per_step": keys_per_step}
    return PrefillVariant("weights_mma.cu", "weights", shape, 256, shared_bytes)


def split_width(layout: Layout) -> int:
    """Returns the floats between the states that a prefill kernel leaves."""
    return divide_up(layout.state_width, 8) * 8


def task_cost_pages(layout: Layout) -> int:
    return divide_up(TASK_COST_BYTES, 2 * PAGE_TOKENS * (layout.head_dim + layout.value_dim))


def choose_weight_splits(gpu: Gpu, units: int, pages: int) -> int:
    """Returns the number of key splits for the weights kernel. Nothing is merged, so there can be many short ones."""
    return max(min(divide_up(8 * gpu.multiprocessors, units), pages // 4), 1)


@functools.lru_cache(1024)
def choose_splits(gpu: Gpu, layout: Layout, units: int, pages: int, most: int) -> int:
    """Returns the number of key splits of each tile of rows, such that the last wave of tasks leaves few SMs idle."""
    cost = task_cost_pages(layout)

    def duration(splits: int) -> float:
        return divide_up(units * splits, gpu.multiprocessors) * (pages / splits + cost) + cost / 2 * (splits > 1)

    filling = (waves * gpu.multiprocessors // units for waves in range(4))
    return min((max(min(splits, most, pages // 2), 1) for splits in filling), key=duration)
