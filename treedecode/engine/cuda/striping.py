"""A GPU rank's attention for reproducible sequences."""

import functools

import cupy

from ...comm.cuda.group import GpuGroup
from ...kernels.cuda.combine import FoldStates, from_row
from ...kernels.cuda.launch import beside_capture
from ...kernels.folding import Fold
from ..backend import Backend
from ..fields import Fields
from ..step import Step
from ..striping import StripedAttention
from .decode import Decode


class GpuStripedAttention(StripedAttention):
    def __init__(self, backend: Backend, decode: Decode) -> None:
        super().__init__(backend)
        self._decode, self._streams, self._fold = decode, decode.streams, functools.cache(FoldStates)
        # Graphs have their own scratch memory. Outgrown buffers are kept, since work may still be queued on them.
        self._scratch: dict[bool, list[cupy.cuda.Memory]] = {False: [], True: []}

    def run(self, step: Step, group: GpuGroup | None, output: Fields) -> None:
        self._group = group
        self.fold_all(step, lambda fold, row: self._fold()(self._streams.current, fold, 0, from_row(output, row)))

    def attend(self, step: Step, stripes: int) -> int:
        size = 4 * stripes * step.tokens * step.heads * step.layout.state_width
        buffers = self._scratch[self._streams.capturing]
        if not buffers or buffers[-1].size < size:
            with beside_capture():
                buffers.append(cupy.cuda.Memory(1 << size.bit_length()))
        self._decode.attend(step, buffers[-1].ptr, stripes=stripes)
        return buffers[-1].ptr

    def merge(self, fold: Fold) -> int:
        assert self._group
        self._fold()(self._streams.current, fold, self._group.states_address)
        return self._group.merge_on_gpu(self._streams.current, fold.leaves.slots * len(fold.rows), fold.width)
