"""Launches attend.cu, plan_runs.cu and store.cu."""

import ctypes
import functools
import struct
from typing import Any, NamedTuple

import cupy

from .. import abi
from ..layout import Layout, divide_up
from .combine import MergeSplits, Splits
from .compiler import SOURCES
from .launch import Kernel, current_gpu
from .prefill import PrefillKernel
from .prefill_variants import split_width, task_cost_pages
from .variants import MOST_UNIT_FLOATS, Grid, Hooks, Variant, choose_variant, defines

HEAD, WORK, MASKING = map(struct.Struct, (abi.STEP + abi.TARGETS, abi.WORK, abi.MASKING))
STORE = struct.Struct(abi.STEP + abi.WORK)
STORE_WARPS, PLAN_THREADS = 8, 1024
PLAN_BYTES = 64 << 10  # runs.cuh keeps so much of its memory for the plan.


class Scratch:
    """Holds the partial states and the counters through which thread blocks merge their results."""

    def __init__(self, blocks: int) -> None:
        self._partials = cupy.cuda.Memory(2 * blocks * MOST_UNIT_FLOATS * 4)
        self._counters = cupy.cuda.Memory((blocks + 1) * 4)
        cupy.cuda.runtime.memset(self._counters.ptr, 0, self._counters.size)
        cupy.cuda.runtime.deviceSynchronize()
        self.partials, self.counters = self._partials.ptr, self._counters.ptr


class Runs(NamedTuple):
    """What a batch needs for a prefill kernel to read a part of it."""

    kernel: PrefillKernel
    hints: list[int]
    memory: cupy.cuda.Memory


class Attention:
    def __init__(self, portable: bool) -> None:
        self.gpu, self.portable = current_gpu(), portable
        # Graphs have their own, so that a replay and an eager call on another stream cannot disturb each other.
        self.scratch = [Scratch(self.gpu.multiprocessors) for _ in ("eager", "captured")]
        self.merge_splits = MergeSplits(self.gpu)
        self._kernels: dict[tuple[Any, ...], Kernel] = {}
        self._plan = functools.lru_cache(maxsize=1024)(self._make_plan)

    def _kernel(self, name: str, layout: Layout, hooks: Hooks, variant: Variant, more_bytes: int = 0) -> Kernel:
        if (key := (name, layout, hooks, variant)) not in self._kernels:
            size = HEAD.size + variant.max_batch * WORK.size + _maskings(hooks, variant) * MASKING.size + more_bytes
            shared_bytes = variant.shared_bytes(layout, self.gpu) if name == "attend" else 0
            options = defines(layout, hooks, **variant._asdict())
            self._kernels[key] = Kernel(self.gpu, SOURCES / f"{name}.cu", name, options, size, shared_bytes)
        return self._kernels[key]

    def _make_plan(
        self, layout: Layout, hooks: Hooks, head_rows: tuple[int, ...], stripes: int, after_runs: bool
    ) -> tuple[Kernel, Variant, Grid]:
        variant, grid = choose_variant(layout, self.gpu, head_rows, self.portable, hooks, stripes, after_runs)
        return self._kernel("attend", layout, hooks, variant), variant, grid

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
        runs: Runs | None = None,
    ) -> None:
        """Writes state rows to the address `states` or, if that is 0, finished rows to `output`."""
        kernel, variant, grid = self._plan(layout, hooks, head_rows, stripes, runs is not None)
        scratch, merges_later = self.scratch[captured], variant.leaves_splits and not stripes
        targets = scratch.partials if merges_later else states, scratch.partials, scratch.counters
        HEAD.pack_into(kernel.parameters, 0, *step, *output, *targets, runs.memory.ptr if runs else 0, group, 1 / group)
        offset = HEAD.size
        for work in works:
            WORK.pack_into(kernel.parameters, offset, *work)
            offset += WORK.size
        for index, masking in enumerate(maskings if hooks.has_maskings else ()):
            MASKING.pack_into(
                kernel.parameters, HEAD.size + variant.max_batch * WORK.size + index * MASKING.size, *masking
            )
        if runs:
            self._plan_runs(stream, layout, hooks, variant, kernel.parameters, runs)
            runs.kernel.launch_runs(stream, step, group, runs.memory.ptr)
        kernel.launch(stream, grid, 32 * variant.warps, start_early=True)
        if merges_later:
            rows, width = head_rows[0] * layout.kv_heads, layout.state_width
            self.merge_splits(stream, Splits(scratch.partials, grid[0], rows, width, width), output, states)

    def _plan_runs(self, stream: int, layout: Layout, hooks: Hooks, variant: Variant, attend: Any, runs: Runs) -> None:
        rest = struct.Struct(f"{len(runs.hints)}i{4 * (variant.max_batch - len(runs.hints))}x4i")
        kernel = self._kernel("plan_runs", layout, hooks, variant, rest.size)
        most_states = (runs.memory.size - PLAN_BYTES) // (4 * split_width(layout))
        limits = runs.kernel.variant.block_rows, task_cost_pages(layout), self.gpu.multiprocessors, most_states
        ctypes.memmove(kernel.parameters, attend, len(attend))
        rest.pack_into(kernel.parameters, len(attend), *runs.hints, *limits)
        kernel.launch(stream, (1, 1, 1), PLAN_THREADS, start_early=True)

    def store(self, stream: int, layout: Layout, step: tuple[Any, ...], work: tuple[int, ...], tokens: int) -> None:
        """At most `tokens` of the new ones fall on this rank."""
        if (key := ("store", layout)) not in self._kernels:
            self._kernels[key] = Kernel(self.gpu, SOURCES / "store.cu", "store", defines(layout), STORE.size)
        kernel, blocks = self._kernels[key], divide_up(2 * tokens * layout.kv_heads, STORE_WARPS)
        STORE.pack_into(kernel.parameters, 0, *step, *work)
        kernel.launch(stream, (blocks, 1, 1), 32 * STORE_WARPS, start_early=True)

    def close(self) -> None:
        self.scratch.clear()


def _maskings(hooks: Hooks, variant: Variant) -> int:
    return variant.max_batch if hooks.has_maskings else 1
