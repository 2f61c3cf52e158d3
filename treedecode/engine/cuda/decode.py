"""A GPU rank's attention for a few query rows of each sequence. One kernel stores the new tokens and attends."""

import functools

import numpy as np

from ...api.options import DEFAULTS, Options
from ...api.tensors import Tensor
from ...cache.shard import Shard
from ...comm.cuda.group import GpuGroup
from ...kernels import abi
from ...kernels.cuda.attend import Attention, Runs
from ...kernels.cuda.variants import NO_HOOKS, Hooks
from ...kernels.cuda.weights import WeightsKernel
from ...tracing import traced
from ..fields import Fields, masking_fields, step_fields, store_fields, work_fields
from ..step import Step
from .arrays import FLOAT32, GpuArrays
from .memory import GpuMemory
from .streams import Streams


def hooks_for(options: Options) -> Hooks:
    if options is DEFAULTS or not (options.window or options.softcap or options.has_arrays):
        return NO_HOOKS
    maskings = [any(masking[field] for masking in options.maskings) for field in range(3)]
    return Hooks(*map(bool, (options.window, options.softcap, options.alibi, options.sinks, *maskings)))


class Decode:
    def __init__(self, kernels: Attention, memory: GpuMemory, arrays: GpuArrays, streams: Streams) -> None:
        self.kernels, self.memory, self.arrays, self.streams = kernels, memory, arrays, streams
        self._weights_kernel = functools.cache(functools.partial(WeightsKernel, kernels.gpu, kernels.portable))

    def store(self, shard: Shard, row: int, length: int, k: Tensor, v: Tensor) -> None:
        if count := shard.placement.local_tokens(length + k.shape[0]) - shard.placement.local_tokens(length):
            fields = store_fields(self.memory.address, shard, row, length, k, v, self.arrays.locate)
            self.kernels.store(self.streams.current, shard.layout, *fields, count)

    def store_new_tokens(self, step: Step) -> None:
        if tokens := step.slot.work.new_tokens:
            (work,), stream = work_fields(step.slots, self.arrays.locate), self.streams.current
            self.kernels.store(stream, step.layout, step_fields(self.memory.address, step), work, tokens)

    def run(self, step: Step, group: GpuGroup | None, output: Fields, runs: Runs | None = None) -> None:
        """Writes finished rows to `output`. With NO_OUTPUT this rank's states are left for the group to merge."""
        self.attend(step, group.states_address if group else 0, output, runs=runs)
        if group and output != abi.NO_OUTPUT:
            group.merge(self.streams.current, step.tokens * step.heads, step.layout.state_width, output)

    @traced
    def attend(
        self, step: Step, states: int, output: Fields = abi.NO_OUTPUT, stripes: int = 0, runs: Runs | None = None
    ) -> None:
        """Writes state rows to the address `states` or, if that is 0, finished rows to `output`."""
        options, group = step.options, step.heads // step.layout.kv_heads
        if runs:
            step = self.with_queries_uploaded(step)
        self.kernels.attend(
            self.streams.current,
            self.streams.capturing,
            step.layout,
            hooks_for(options),
            step_fields(self.memory.address, step),
            work_fields(step.slots, self.arrays.locate),
            [masking_fields(masking) for masking in options.maskings] if options.maskings else [],
            group,
            step.head_rows,
            output,
            states,
            stripes,
            runs,
        )

    def with_queries_uploaded(self, step: Step) -> Step:
        """Every task of a prefill kernel reads its queries, which would be slow across PCIe."""
        if all(slot.work.q.on_gpu for slot in step.slots):
            return step
        slots = [slot.with_queries(self.arrays.upload(slot.work.q)) for slot in step.slots]
        return Step(slots, step.options, step.signature)

    def weights(self, step: Step, lse: Tensor, start: int, stop: int, hidden: int) -> np.ndarray:
        found, (address, *_) = self.arrays.pinned((step.tokens, step.heads, stop - start), FLOAT32)
        found[...] = 0
        if pages := step.slot.shard.local_page_range(start, stop):
            (work,) = work_fields(step.slots, lambda q: self.arrays.upload(q).fields)
            target = address, self.arrays.upload(lse).fields[0], start, stop
            fields = *step_fields(self.memory.address, step), *work, *masking_fields(step.options.masking), *target
            kernel = self._weights_kernel(step.layout, hooks_for(step.options))
            kernel.launch(self.streams.current, fields, step.tokens * step.heads // step.layout.kv_heads, pages)
            self.memory.synchronize()
        return np.maximum(found, hidden)  # The kernel writes -1 for a masked key.
