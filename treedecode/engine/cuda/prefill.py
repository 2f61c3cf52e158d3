"""A GPU rank's attention for many query rows of one sequence. With several shards it goes in slices, and each slice
is merged on a second stream while the next one is computed."""

import functools

import cupy
from cupy.cuda import runtime

from ...api.tensors import GpuTensor
from ...comm.cuda.group import GpuGroup
from ...kernels import abi
from ...kernels.cuda.combine import MergeStates, from_row
from ...kernels.cuda.prefill import PrefillKernel, choose_prefill, choose_splits, choose_weight_splits, choose_weights
from ...kernels.cuda.variants import Hooks, uses_tensor_cores
from ...kernels.layout import Layout, divide_up
from ..fields import Fields, masking_fields, step_fields, work_fields
from ..step import Slot, Step
from .decode import Decode, hooks_for

SCRATCH_BYTES = 24 << 20  # This holds the states of one slice's splits.
MOST_DECODE_ROWS = 32  # A KV head with more query rows than this goes to the prefill kernels.


def _seen_pages(step: Step) -> int:
    length = step.slot.length + step.slot.work.new_tokens
    tokens = min(length, step.tokens + (step.options.window or length))
    return divide_up(tokens, abi.PAGE_TOKENS * step.slot.shard.placement.period)


class Scratch:
    """A slice's states, between the kernel that computes them and the one that takes them away."""

    def __init__(self) -> None:
        self.memory = cupy.cuda.Memory(SCRATCH_BYTES)
        self.written, self.read = (cupy.cuda.Event(disable_timing=True) for _ in range(2))


class Prefill:
    def __init__(self, decode: Decode, merges: bool) -> None:
        self._decode, self._gpu, self._streams = decode, decode.kernels.gpu, decode.streams
        self._scratch = [Scratch() for _ in range(2 if merges else 1)]
        self._merging = cupy.cuda.Stream(non_blocking=True, priority=-1)
        self._merged = cupy.cuda.Event(disable_timing=True)
        self._merge = functools.cache(MergeStates)
        self.kernel = functools.cache(self._new_kernel)

    def has_kernel(self, layout: Layout) -> bool:
        is_wide = max(layout.stored_dims) > abi.WIDE_DIM
        return uses_tensor_cores(layout, self._gpu, self._decode.kernels.portable) and not is_wide

    def suits(self, rows: int, layout: Layout) -> bool:
        return rows > MOST_DECODE_ROWS * layout.kv_heads and self.has_kernel(layout)

    def _new_kernel(self, layout: Layout, hooks: Hooks, weights: bool = False) -> PrefillKernel:
        variant, memory = choose_weights(layout) if weights else choose_prefill(layout, self._gpu), self._decode.memory
        return PrefillKernel(self._gpu, variant, layout, hooks, memory.address, memory.capacity * abi.BLOCK_BYTES)

    def _launch(self, step: Step, splits: int, output: Fields, states: int, weights: bool = False) -> None:
        (work,), masking = work_fields(step.slots), masking_fields(step.options.masking)
        fields = *step_fields(self._decode.memory.address, step), *work, *masking
        kernel, group = self.kernel(step.layout, hooks_for(step.options), weights), step.heads // step.layout.kv_heads
        kernel.launch(self._streams.current, fields, step.tokens, group, splits, output, states)

    def weights(self, step: Step, lse: GpuTensor, out: GpuTensor) -> None:
        kv_heads = step.layout.kv_heads
        splits = choose_weight_splits(self._gpu, step.tokens * step.heads // kv_heads, kv_heads, _seen_pages(step))
        self._launch(step, splits, (out.fields[0], lse.fields[0], out.fields[-1], step.slot.length), 0, weights=True)

    def run(self, step: Step, group: GpuGroup | None, output: Fields) -> None:
        """Writes finished rows to `output`. With NO_OUTPUT the states must fit one step, and are left for the group."""
        slot, width, stream = step.slot, step.layout.state_width, self._streams.current
        if slot.work.k and slot.work.v:
            self._decode.store(slot.shard, slot.row, slot.length, slot.work.k, slot.work.v)
        work = slot.work.queries_only(self._decode.arrays.upload(step.q))
        stored = Step(
            [Slot(work, slot.shard, slot.row, slot.length + slot.work.new_tokens)], step.options, step.signature
        )
        if group:
            self._run_in_slices(stored, group, output)
            return
        splits, states = self._splits(step.tokens, stored), self._scratch[0].memory.ptr
        direct = splits == 1 and step.q.on_gpu  # The kernel's own narrow stores would be slow across PCIe.
        self._launch(stored, splits, output, 0 if direct else states)
        if not direct:
            self._merge()(stream, states, step.tokens * step.heads, width, output, parts=splits)

    def _splits(self, tokens: int, step: Step) -> int:
        rows, kv_heads = tokens * step.heads, step.layout.kv_heads
        most = SCRATCH_BYTES // (4 * rows * step.layout.state_width)
        return choose_splits(self._gpu, rows // kv_heads, kv_heads, _seen_pages(step), most)

    def _run_in_slices(self, step: Step, group: GpuGroup, output: Fields) -> None:
        stream, parts = self._streams.current, list(step.slices(abi.STEP_STATE_BYTES // (4 * step.layout.state_width)))
        splits = self._splits(parts[0][1].tokens, step)
        # Between nodes a merge holds up the host, so the next slice is queued first.
        for index in range(len(parts) + 1):
            if index < len(parts):
                scratch = self._scratch[index % 2]
                runtime.streamWaitEvent(stream, scratch.read.ptr)
                self._launch(parts[index][1], splits, output, scratch.memory.ptr)
                runtime.eventRecord(scratch.written.ptr, stream)
            if index:
                tokens, part = parts[index - 1]
                rows = from_row(output, tokens.start * step.heads)
                self._merge_slice(part, group, self._scratch[(index - 1) % 2], splits, rows)
        runtime.streamWaitEvent(stream, self._merging.record(self._merged).ptr)

    def _merge_slice(self, part: Step, group: GpuGroup, scratch: Scratch, splits: int, output: Fields) -> None:
        rows, width = part.tokens * part.heads, part.layout.state_width
        self._merging.wait_event(scratch.written)
        self._merge()(self._merging.ptr, scratch.memory.ptr, rows, width, output, group.states_address, splits)
        self._merging.record(scratch.read)
        if output != abi.NO_OUTPUT:
            group.merge(self._merging.ptr, rows, width, output)

    def close(self) -> None:
        self._scratch.clear()
        del self.kernel
