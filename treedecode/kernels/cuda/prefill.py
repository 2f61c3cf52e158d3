"""Chooses among the kernels for many query rows, and launches them. The shapes were measured on H100s."""

import ctypes
import struct
from typing import Any, NamedTuple

import numpy as np

from .. import abi
from ..layout import Layout, divide_up
from .compiler import SOURCES
from .launch import Kernel, check, driver
from .variants import Gpu, Hooks, defines

BLOCK_ROWS = 128
WGMMA_STAGES = 3
BLOCK_COST_PAGES = 8  # Starting and ending a thread block takes as long as this many pages.
TENSOR_MAP_BYTES = 128
PARAMETERS = struct.Struct(f"{TENSOR_MAP_BYTES}s" + abi.STEP + abi.WORK + abi.MASKING + abi.OUTPUT + "Q2i24x")


class PrefillVariant(NamedTuple):
    source: str
    function: str
    shape: dict[str, int]
    threads: int
    shared_bytes: int


def choose_prefill(layout: Layout, gpu: Gpu) -> PrefillVariant:
    key_dim, value_dim = layout.stored_dims
    if gpu.arch == 90 and key_dim == value_dim in (64, 128) and not (layout.quantized or layout.values_in_keys):
        shared_bytes = WGMMA_STAGES * 2 * abi.PAGE_TILES * layout.tile_bytes
        return PrefillVariant("prefill_wgmma.cu", "prefill", {"stages": WGMMA_STAGES}, 384, shared_bytes)
    keys_per_step = 64 if key_dim + value_dim <= 320 else 32
    stage_bytes = keys_per_step * (2 * (key_dim + value_dim + 16) + 4)
    return PrefillVariant("prefill_mma.cu", "prefill", {"keys_per_step": keys_per_step}, 256, 2 * stage_bytes)


def choose_weights(layout: Layout) -> PrefillVariant:
    key_dim = layout.stored_dims[0]
    keys_per_step = 64 if key_dim <= 128 else 32
    shared_bytes = 2 * keys_per_step * (2 * (key_dim + 8) + 4) + BLOCK_ROWS * (4 * (keys_per_step + 8) + 8)
    return PrefillVariant("weights_mma.cu", "weights", {"keys_per_step": keys_per_step}, 256, shared_bytes)


def choose_weight_splits(gpu: Gpu, head_rows: int, kv_heads: int, pages: int) -> int:
    """Returns the number of key splits for the weights kernel. Nothing is merged, so there can be many short ones."""
    blocks = divide_up(head_rows, BLOCK_ROWS) * kv_heads
    return max(min(divide_up(8 * gpu.multiprocessors, blocks), pages // 4), 1)


def choose_splits(gpu: Gpu, head_rows: int, kv_heads: int, pages: int, most: int) -> int:
    """Returns the number of key splits, chosen so that the last wave of thread blocks leaves few SMs idle."""
    blocks = divide_up(head_rows, BLOCK_ROWS) * kv_heads

    def duration(splits: int) -> float:
        return divide_up(blocks * splits, gpu.multiprocessors) * (pages / splits + BLOCK_COST_PAGES)

    filling = (waves * gpu.multiprocessors // blocks for waves in range(4))
    return min((max(min(splits, most, pages // BLOCK_COST_PAGES), 1) for splits in filling), key=duration)


class PrefillKernel:
    def __init__(
        self, gpu: Gpu, variant: PrefillVariant, layout: Layout, hooks: Hooks, pool_address: int, pool_bytes: int
    ) -> None:
        all_defines = defines(layout, hooks._replace(sinks=False), **variant.shape)  # Sinks are a run-time branch.
        self._kernel = Kernel(
            gpu, SOURCES / variant.source, variant.function, all_defines, PARAMETERS.size, variant.shared_bytes
        )
        self._threads, self._kv_heads = variant.threads, layout.kv_heads
        self._tensor_map = _tensor_map(layout, pool_address, pool_bytes) if "stages" in variant.shape else b""

    def launch(
        self,
        stream: int,
        fields: tuple[Any, ...],
        tokens: int,
        group: int,
        splits: int,
        output: tuple[int, ...],
        states: int,
    ) -> None:
        """`fields` are a `Step`, a `Work` and a `Masking` of abi.h. Writes each split's state rows to the address
        `states` or, if that is 0, the only split's finished rows to `output`."""
        PARAMETERS.pack_into(self._kernel.parameters, 0, self._tensor_map, *fields, *output, states, group, 0)
        self._kernel.launch(stream, (divide_up(tokens * group, BLOCK_ROWS), splits, self._kv_heads), self._threads)


def _tensor_map(layout: Layout, pool_address: int, pool_bytes: int) -> bytes:
    """Returns the TMA descriptor for copying 64 dims of a page's keys or values. Sizes list the inner axis first."""
    uint16, swizzle_128, promote_to_128 = 1, 3, 2
    sizes = (ctypes.c_uint64 * 3)(layout.stored_dims[0], 2 * abi.TILE_TOKENS, pool_bytes // layout.tile_bytes)
    strides = (ctypes.c_uint64 * 2)(layout.value_stride, layout.tile_bytes)
    box, steps = (ctypes.c_uint32 * 3)(64, abi.TILE_TOKENS, abi.PAGE_TILES), (ctypes.c_uint32 * 3)(1, 1, 1)
    room = np.zeros(2 * TENSOR_MAP_BYTES, np.uint8)
    aligned = room[-room.ctypes.data % TENSOR_MAP_BYTES :][:TENSOR_MAP_BYTES]
    target, pool = ctypes.c_void_p(aligned.ctypes.data), ctypes.c_void_p(pool_address)
    encode = driver().cuTensorMapEncodeTiled
    check(encode(target, uint16, 3, pool, sizes, strides, box, steps, 0, swizzle_128, promote_to_128, 0))
    return aligned.tobytes()
