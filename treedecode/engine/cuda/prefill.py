"""A GPU rank's attention for many query rows of one sequence. With several shards a long call goes in slices, and each
slice is merged on a second stream while the next one is computed."""

import functools

import cupy
from cupy.cuda import runtime

from ...api.tensors import GpuTensor, Tensor
from ...comm.cuda.group import GpuGroup
from ...kernels import abi
from ...kernels.cuda.combine import Splits, from_row
from ...kernels.cuda.launch import beside_capture
from ...kernels.cuda.prefill import PrefillKernel
from ...kernels.cuda.prefill_variants import (
    choose_prefill,
    choose_splits,
    choose_weight_splits,
    choose_weights,
    split_width,
)
from ...kernels.cuda.variants import Hooks
from ...kernels.layout import Layout, divide_up
from ..fields import Fields, masking_fields, step_fields, work_fields
from ..step import NO_ENTRY, Step
from .decode import Decode, hooks_for

# This holds the states of one slice's splits, or those of a batch's runs at every level.
SCRATCH_BYTES = (abi.SHARED_LEVELS + 4) * abi.STEP_STATE_BYTES
PLANNED_TOKENS = 1 << 15  # A planned step's graph knows no length, and divides its work as for this one.
LONG_TOKENS = 4096
CAPTURED = 2  # Graphs have the third scratch memory to themselves.


def _seen_pages(step: Step) -> int:
    slot = step.slot
    length = slot.length + slot.work.new_tokens
    if slot.entry != NO_ENTRY:
        length = max(slot.length, slot.shard.reserved) or PLANNED_TOKENS
    tokens = min(length, step.tokens + (step.options.window or length))
    return divide_up(tokens, abi.PAGE_TOKENS * slot.shard.placement.period)


class Scratch:
    """States, between the kernel that computes them and the one that takes them away."""

    def __init__(self) -> None:
        with beside_capture():
            self.memory = cupy.cuda.Memory(SCRATCH_BYTES)
        self.written, self.read = (cupy.cuda.Event(disable_timing=True) for _ in range(2))


class Prefill:
    def __init__(self, decode: Decode, merges: bool) -> None:
        self._decode, self._gpu, self._streams = decode, decode.kernels.gpu, decode.streams
        self._scratch = {index: Scratch() for index in range(2 if merges else 1)}
        self._merging = cupy.cuda.Stream(non_blocking=True, priority=-1)
        self._merged = cupy.cuda.Event(disable_timing=True)
        self.kernel = functools.cache(self._new_kernel)

    def _new_kernel(self, layout: Layout, hooks: Hooks, runs: bool = False, weights: bool = False) -> PrefillKernel:
        variant = choose_weights(layout) if weights else choose_prefill(layout, self._gpu, hooks)
        memory = self._decode.memory
        return PrefillKernel(self._gpu, variant, layout, hooks, runs, memory.address, memory.capacity)

    def scratch(self) -> Scratch:
        if self._streams.capturing and CAPTURED not in self._scratch:
            self._scratch[CAPTURED] = Scratch()
        return self._scratch[CAPTURED if self._streams.capturing else 0]

    def _launch(self, kernel: PrefillKernel, step: Step, splits: int, output: Fields, states: int) -> None:
        (work,), masking = work_fields(step.slots, _address_on_gpu), masking_fields(step.options.masking)
        counter = self._decode.kernels.scratch[self._streams.capturing].counters
        fields = *step_fields(self._decode.memory.address, step), *work, *masking, *output, states, counter
        group = step.heads // step.layout.kv_heads
        kernel.launch(self._streams.current, fields, step.tokens, group, splits, _seen_pages(step))

    def weights(self, step: Step, lse: GpuTensor, out: GpuTensor) -> None:
        kernel = self.kernel(step.layout, hooks_for(step.options), weights=True)
        splits = choose_weight_splits(self._gpu, kernel.units(*step.head_rows), _seen_pages(step))
        self._launch(kernel, step, splits, (out.fields[0], lse.fields[0], out.fields[-1], step.slot.length), 0)

    def run(self, step: Step, group: GpuGroup | None, output: Fields) -> None:
        """Writes finished rows to `output`. With NO_OUTPUT the states must fit one step, and are left for the group."""
        rows, width = step.tokens * step.heads, step.layout.state_width
        kernel, is_on_gpu = self.kernel(step.layout, hooks_for(step.options)), step.q.on_gpu
        step = self._decode.with_queries_uploaded(step)
        self._decode.store_new_tokens(step)
        if group and 4 * rows * width > abi.STEP_STATE_BYTES:
            self._run_in_slices(kernel, step, group, output)
            return
        if not group and is_on_gpu and (tokens := self._tokens_in_whole_waves(kernel, step)):
            for span, part in step.slices(tokens * step.heads):
                self._attend(kernel, part, from_row(output, span.start * step.heads), may_write=True)
            return
        # The kernel's own narrow stores would be slow across PCIe.
        self._attend(kernel, step, output, is_on_gpu and not group, group.states_address if group else 0)
        if group and output != abi.NO_OUTPUT:
            group.merge(self._streams.current, rows, width, output)

    def _attend(self, kernel: PrefillKernel, step: Step, output: Fields, may_write: bool, merged: int = 0) -> None:
        """Writes state rows to the address `merged` or, if that is 0, finished rows to `output`."""
        splits, states = self._splits(kernel, step, step), self.scratch().memory.ptr
        direct = splits == 1 and may_write
        self._launch(kernel, step, splits, output, 0 if direct else states)
        if not direct:
            self._decode.kernels.merge_splits(self._streams.current, _left_by(step, states, splits), output, merged)

    def _tokens_in_whole_waves(self, kernel: PrefillKernel, step: Step) -> int:
        """After a long context all tasks are equally long, and a last wave of few would leave most SMs idle. Those are
        better launched apart, with their keys split. Returns the tokens before them, or 0 if that would not pay."""
        waves, rest = divmod(kernel.units(*step.head_rows), sms := self._gpu.multiprocessors)
        if self._streams.capturing or not 0 < rest < 0.8 * sms or step.slot.length < max(8 * step.tokens, LONG_TOKENS):
            return 0
        return waves * sms // step.layout.kv_heads * kernel.variant.block_rows * step.tokens // step.head_rows[0]

    def _splits(self, kernel: PrefillKernel, step: Step, part: Step) -> int:
        most = SCRATCH_BYTES // (4 * part.tokens * part.heads * split_width(step.layout))
        return choose_splits(self._gpu, step.layout, kernel.units(*part.head_rows), _seen_pages(step), most)

    def _run_in_slices(self, kernel: PrefillKernel, step: Step, group: GpuGroup, output: Fields) -> None:
        stream, parts = self._streams.current, list(step.slices(abi.STEP_STATE_BYTES // (4 * step.layout.state_width)))
        splits = self._splits(kernel, step, parts[0][1])
        # Between nodes a merge holds up the host, so the next slice is queued first.
        for index in range(len(parts) + 1):
            if index < len(parts):
                scratch = self._scratch[index % 2]
                runtime.streamWaitEvent(stream, scratch.read.ptr)
                self._launch(kernel, parts[index][1], splits, output, scratch.memory.ptr)
                runtime.eventRecord(scratch.written.ptr, stream)
            if index:
                tokens, part = parts[index - 1]
                rows = from_row(output, tokens.start * step.heads)
                self._merge_slice(part, group, self._scratch[(index - 1) % 2], splits, rows)
        runtime.streamWaitEvent(stream, self._merging.record(self._merged).ptr)

    def _merge_slice(self, part: Step, group: GpuGroup, scratch: Scratch, splits: int, output: Fields) -> None:
        rows, width, stream = part.tokens * part.heads, part.layout.state_width, self._merging.ptr
        self._merging.wait_event(scratch.written)
        self._decode.kernels.merge_splits(
            stream, _left_by(part, scratch.memory.ptr, splits), output, group.states_address
        )
        self._merging.record(scratch.read)
        group.merge(stream, rows, width, output)

    def close(self) -> None:
        self._scratch.clear()
        del self.kernel


def _left_by(step: Step, address: int, splits: int) -> Splits:
    return Splits(address, splits, step.tokens * step.heads, step.layout.state_width, split_width(step.layout))


def _address_on_gpu(tensor: Tensor) -> Fields:
    """The kernel does not read the new tokens, so those on the host need no address."""
    return tensor.fields if tensor.on_gpu else abi.NO_ARRAY
