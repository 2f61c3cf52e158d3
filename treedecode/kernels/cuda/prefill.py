"""Launches the kernels for many query rows."""

import ctypes
import struct
from typing import Any

import numpy as np

from .. import abi
from ..layout import Layout, divide_up
from .compiler import SOURCES
from .launch import Kernel, check, driver
from .prefill_variants import L2_BYTES, LINE_DIMS, PrefillVariant
from .variants import Gpu, Hooks, defines

TENSOR_MAP_BYTES = 128
ONE_SEQUENCE = struct.Struct(abi.WORK + abi.MASKING + abi.OUTPUT)
NO_SEQUENCE = ONE_SEQUENCE.unpack(bytes(ONE_SEQUENCE.size))
PARAMETERS = struct.Struct(f"{2 * TENSOR_MAP_BYTES}s{abi.STEP}{ONE_SEQUENCE.format}QQ3i")


class PrefillKernel:
    def __init__(
        self, gpu: Gpu, variant: PrefillVariant, layout: Layout, hooks: Hooks, runs: bool, pool: int, blocks: int
    ) -> None:
        all_defines = defines(layout, hooks._replace(sinks=False), runs=runs, **variant.shape)  # Sinks are a branch.
        size = PARAMETERS.size + -PARAMETERS.size % 64
        self._kernel = Kernel(gpu, SOURCES / variant.source, variant.function, all_defines, size, variant.shared_bytes)
        self._gpu, self._layout, self.variant, self._tensor_maps = gpu, layout, variant, b""
        if "stages" in variant.shape and not layout.quantized:
            key_dim, value_dim = layout.stored_dims
            self._tensor_maps = _tensor_map(pool, blocks, key_dim, key_dim * layout.item_bytes)
            self._tensor_maps += _tensor_map(pool + layout.values_offset, blocks, value_dim, layout.value_stride)

    def units(self, head_rows: int) -> int:
        """Counts the tasks of one split."""
        return divide_up(head_rows, self.variant.block_rows) * self._layout.kv_heads

    def launch(self, stream: int, fields: tuple[Any, ...], tokens: int, group: int, splits: int, pages: int) -> None:
        """`fields` are those of `Parameters` in prefill_task.cuh from `step` to `counter`. The rows see `pages`."""
        tasks, layout = self.units(tokens * group) * splits, self._layout
        is_short = pages * layout.page_tiles * layout.tile_bytes <= L2_BYTES
        PARAMETERS.pack_into(self._kernel.parameters, 0, self._tensor_maps, *fields, group, splits, is_short)
        # A block that stays loads its next task's keys early. Long tasks gain more from being handed out as SMs end.
        stays = is_short and self.variant.function == "prefill"
        self._launch(stream, min(tasks, self._gpu.multiprocessors) if stays else tasks)

    def launch_runs(self, stream: int, step: tuple[Any, ...], group: int, plan: int) -> None:
        PARAMETERS.pack_into(self._kernel.parameters, 0, self._tensor_maps, *step, *NO_SEQUENCE, plan, 0, group, 0, 0)
        self._launch(stream, self._gpu.multiprocessors)

    def _launch(self, stream: int, blocks: int) -> None:
        self._kernel.launch(stream, (blocks, 1, 1), self.variant.threads, start_early=True)


def _tensor_map(address: int, blocks: int, dims: int, row_bytes: int) -> bytes:
    """Returns the TMA descriptor for copying 64 dims of a tile; see key_feed.cuh. Sizes list the inner axis first."""
    uint16, swizzle_128, promote_to_256, lead = 1, 3, 3, abi.TILE_TOKENS * row_bytes
    sizes = (ctypes.c_uint64 * 4)(dims, abi.TILE_TOKENS, (abi.BLOCK_BYTES + lead) // 16, blocks)
    strides = (ctypes.c_uint64 * 3)(row_bytes, 16, abi.BLOCK_BYTES)
    box, steps = (ctypes.c_uint32 * 4)(LINE_DIMS, abi.TILE_TOKENS, 1, 1), (ctypes.c_uint32 * 4)(1, 1, 1, 1)
    room = np.zeros(2 * TENSOR_MAP_BYTES, np.uint8)
    aligned = room[-room.ctypes.data % TENSOR_MAP_BYTES :][:TENSOR_MAP_BYTES]
    target, first = ctypes.c_void_p(aligned.ctypes.data), ctypes.c_void_p(address - lead)
    encode = driver().cuTensorMapEncodeTiled
    check(encode(target, uint16, 4, first, sizes, strides, box, steps, 0, swizzle_128, promote_to_256, 0))
    return aligned.tobytes()
