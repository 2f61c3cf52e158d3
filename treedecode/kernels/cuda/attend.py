"""Launches attend.cu and store.cu."""

import functools
import struct
from typing import Any

import cupy

from .. import abi
from ..layout import Layout, divide_up
from .compiler import SOURCES
from .launch import Kernel, current_gpu
from .variants import MOST_UNIT_FLOATS, Grid, Hooks, Variant, choose_variant, defines

HEAD, WORK, MASKING = map(struct.Struct, (abi.STEP + abi.TARGETS, abi.WORK, abi.MASKING))
STORE = struct.Struct(abi.STEP + abi.WORK)
STORE_WARPS = 8


class Scratch:
    """Holds the partial states and the counters through which thread blocks merge their results."""

    def __init__(self, blocks: int) -> None:
        self._partials = cupy.cuda.Memory(2 * blocks * MOST_UNIT_FLOATS * 4)
        self._counters = cupy.cuda.Memory((blocks + 1) * 4)
        cupy.cuda.runtime.memset(self._counters.ptr, 0, self._counters.size)
        cupy.cuda.runtime.deviceSynchronize()
        self.fields = self._partials.ptr, self._counters.ptr


class Attention:
    def __init__(self, portable: bool) -> None:
        self.gpu, self.portable = current_gpu(), portable
        self.start_early = True
        # Graphs have their own, so that a replay and an eager call on another stream cannot disturb each other.
        self._scratch = [Scratch(self.gpu.multiprocessors) for _ in ("eager", "captured")]
        self._attend_kernels: dict[tuple[Layout, Hooks, Variant], Kernel] = {}
        self._store_kernels: dict[Layout, Kernel] = {}
        self._plan = functools.lru_cache(maxsize=1024)(self._make_plan)

    def _make_plan(
        self, layout: Layout, hooks: Hooks, head_rows: tuple[int, ...], stripes: int
    ) -> tuple[Kernel, Grid, int, int]:
        """Returns the kernel, its grid, its threads per block, and the offset of the maskings in its parameters."""
        variant, grid = choose_variant(layout, self.gpu, head_rows, self.portable, hooks, stripes)
        key, maskings_offset = (layout, hooks, variant), HEAD.size + variant.max_batch * WORK.size
        if key not in self._attend_kernels:
            self._attend_kernels[key] = Kernel(
                self.gpu,
                SOURCES / "attend.cu",
                "attend",
                defines(layout, hooks, **variant._asdict()),
                maskings_offset + variant.max_batch * MASKING.size,
                variant.shared_bytes(layout, self.gpu),
            )
        return self._attend_kernels[key], grid, 32 * variant.warps, maskings_offset

    def attend(
        self,
        stream: int,
        captured: bool,
        layout: Layout,
        hooks: Hooks,
        step: tuple[Any, ...],
        works: list[tuple[int, ...]],
        maskings: list[tuple[int, ...]],
        group: int,
        head_rows: tuple[int, ...],
        output: tuple[int, ...],
        states: int,
        stripes: int = 0,
    ) -> None:
        """Writes state rows to the address `states` or, if that is 0, finished rows to `output`."""
        kernel, grid, threads, maskings_offset = self._plan(layout, hooks, head_rows, stripes)
        HEAD.pack_into(kernel.parameters, 0, *step, *output, states, *self._scratch[captured].fields, group, 1 / group)
        offset = HEAD.size
        for work in works:
            WORK.pack_into(kernel.parameters, offset, *work)
            offset += WORK.size
        for masking in maskings:
            MASKING.pack_into(kernel.parameters, maskings_offset, *masking)
            maskings_offset += MASKING.size
        kernel.launch(stream, grid, threads, self.start_early)

    def store(self, stream: int, layout: Layout, step: tuple[Any, ...], work: tuple[int, ...], tokens: int) -> None:
        """`tokens` is how many of the new ones fall on this rank."""
        if layout not in self._store_kernels:
            kernel = Kernel(self.gpu, SOURCES / "store.cu", "store", defines(layout), STORE.size)
            self._store_kernels[layout] = kernel
        kernel = self._store_kernels[layout]
        STORE.pack_into(kernel.parameters, 0, *step, *work)
        kernel.launch(stream, (divide_up(2 * tokens * layout.kv_heads, STORE_WARPS), 1, 1), 32 * STORE_WARPS)

    def close(self) -> None:
        self._scratch.clear()
