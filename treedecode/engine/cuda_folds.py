"""What lies between a GPU rank's attention and the tree, for head groups and for reproducible sequences."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import cupy

from ..api.options import Options
from ..combine.gpu import GpuTree
from ..kernels.cuda.combine import FoldStates, from_row
from ..kernels.cuda.launch import beside_capture
from .backend import Placed
from .striping import FoldTo, StripedStep

if TYPE_CHECKING:
    from .cuda import CudaBackend


class Folds:
    """The kernel, and room for the states that it reads."""

    def __init__(self) -> None:
        self._rooms: dict[bool, list[cupy.cuda.Memory]] = {False: [], True: []}

    @functools.cached_property
    def launch(self) -> FoldStates:
        return FoldStates()

    def room(self, size: int, captured: bool) -> int:
        """Graphs have their own. Outgrown ones are kept, since work may still be queued on them."""
        rooms = self._rooms[captured]
        if not rooms or rooms[-1].size < size:
            with beside_capture():
                rooms.append(cupy.cuda.Memory(1 << size.bit_length()))
        return rooms[-1].ptr


class HeadGroupTree:
    """Stands in for a `GpuTree` in one step, and is given only the states of this rank's heads."""

    def __init__(self, tree: GpuTree, folds: Folds, room: int, widening: Callable[[int], bytes], groups: int) -> None:
        """`widening` takes a number of rows."""
        self._tree, self._folds, self.states_address, self._widening, self._groups = tree, folds, room, widening, groups

    def finish_on_gpu(self, stream: int, rows: int, width: int, output: tuple[int, ...]) -> None:
        self._folds.launch(stream, self._widening(rows))
        self._tree.finish_on_gpu(stream, rows * self._groups, width, output)

    def merge_to_host(self, stream: int, rows: int, width: int) -> int:
        self._folds.launch(stream, self._widening(rows))
        return self._tree.merge_to_host(stream, rows * self._groups, width)


class CudaStripedStep(StripedStep):
    backend: "CudaBackend"

    def step(self, placed: list[Placed], options: Options, signature: int, output: tuple[int, ...]) -> None:
        def finish(fold_to: FoldTo, first: int, _: int) -> None:
            self.backend.folds.launch(self.backend.streams.current, fold_to(0), from_row(output, first))

        self.run(placed, options, signature, finish)

    def attend(self, placed: Placed, options: Options, signature: int) -> int:
        (tokens, heads, _), stripes, backend = placed[0].q.shape, len(placed[1].placement.held), self.backend
        states = backend.folds.room(4 * stripes * tokens * heads * placed[1].layout.state_width, backend.capturing)
        backend.attend([placed], options, signature, states, stripes=stripes)
        return states

    def combine(self, fold_to: FoldTo, rows: int, width: int) -> int:
        tree, stream = self.backend.gpu_tree, self.backend.streams.current
        assert tree
        self.backend.folds.launch(stream, fold_to(tree.states_address))
        return tree.merge_on_gpu(stream, rows, width)
