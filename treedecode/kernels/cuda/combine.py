"""Launches combine.cu, merge_splits.cu, host_merge.cu, fold.cu and addends.cu."""

import struct
from typing import Any, NamedTuple

from .. import abi
from ..folding import Fold
from ..layout import divide_up
from .compiler import SOURCES
from .launch import Kernel, current_gpu
from .variants import Gpu

HEAD, PEERS = struct.Struct(abi.OUTPUT + "QQ3i0q"), struct.Struct(abi.PEERS)
OUTPUT, FOLD = struct.Struct(abi.OUTPUT), struct.Struct(abi.FOLD)
SPLITS = struct.Struct(abi.OUTPUT + "QQ5i0q")
ADDENDS = struct.Struct(abi.ADDENDS + "QifI0q")
HOST_MERGE = struct.Struct(abi.OUTPUT + "Q3iQQQq")
THREADS, SPLITS_PER_TEAM = 256, 9
ITEM_BYTES = {code: abi.NUMPY_DTYPES[name].itemsize for name, code in abi.DTYPE_CODES.items() if "float" in name}


def from_row(output: tuple[int, ...], row: int) -> tuple[int, ...]:
    """Returns the part of an `Output` of abi.h that begins at `row`."""
    address, lse, dtype, value_dim = output
    return address + row * value_dim * ITEM_BYTES[dtype], lse and lse + 4 * row, dtype, value_dim


class MoveStates:
    def __init__(self) -> None:
        self._kernel = Kernel(current_gpu(), SOURCES / "combine.cu", "move_states", {}, HEAD.size + PEERS.size)

    def __call__(self, stream: int, states: int, rows: int, width: int, output: tuple[int, ...], to: int = 0) -> None:
        """Writes state rows to the address `to` or, if that is 0, finished rows to `output`."""
        HEAD.pack_into(self._kernel.parameters, 0, *output, states, to, rows, width, 0)
        self._kernel.launch(stream, (divide_up(rows * width // 4, THREADS), 1, 1), THREADS)


class Splits(NamedTuple):
    """The states [split][row] that a kernel has left. A row has `width` floats, and the next one is `stride` on."""

    address: int
    splits: int
    rows: int
    width: int
    stride: int


class MergeSplits:
    def __init__(self, gpu: Gpu) -> None:
        self._kernel = Kernel(gpu, SOURCES / "merge_splits.cu", "merge_splits", {}, SPLITS.size)

    def __call__(self, stream: int, states: Splits, output: tuple[int, ...], merged: int) -> None:
        """Writes state rows to the address `merged` or, if that is 0, finished rows to `output`."""
        address, splits, rows, width, stride = states
        teams = min(1 << (divide_up(splits, SPLITS_PER_TEAM) - 1).bit_length(), 16)
        SPLITS.pack_into(self._kernel.parameters, 0, *output, address, merged, rows, width, splits, teams, stride)
        threads = teams * rows * (width - abi.STATE_TRAILER) // 4
        self._kernel.launch(stream, (divide_up(threads, THREADS), 1, 1), THREADS, start_early=True)


class FoldStates:
    def __init__(self) -> None:
        self._kernel = Kernel(current_gpu(), SOURCES / "fold.cu", "fold", {}, OUTPUT.size + FOLD.size)

    def __call__(self, stream: int, fold: Fold, folded: int, output: tuple[int, ...] = abi.NO_OUTPUT) -> None:
        """Writes state rows to the address `folded` or, if that is 0, finished rows to `output`."""
        self._kernel.parameters.raw = OUTPUT.pack(*output) + fold.pack(folded)
        warps = len(fold.rows) * (fold.width - abi.STATE_TRAILER) // 4
        self._kernel.launch(stream, (divide_up(32 * warps, THREADS), fold.leaves.slots, 1), THREADS)


class PackAddends:
    def __init__(self) -> None:
        self._kernel = Kernel(current_gpu(), SOURCES / "addends.cu", "pack_addends", {}, ADDENDS.size)

    def __call__(self, stream: int, addends: abi.Addends, states: int, width: int, first: bool, signature: int) -> None:
        ADDENDS.pack_into(self._kernel.parameters, 0, *addends, states, width, first, signature)
        self._kernel.launch(stream, (divide_up(addends.rows * width // 4, THREADS), 1, 1), THREADS)


class MergeOnHost:
    def __init__(self, mailslot: int, failure_address: int, outcome_address: int, timeout: float) -> None:
        self._kernel = Kernel(current_gpu(), SOURCES / "host_merge.cu", "merge_on_host", {}, HOST_MERGE.size)
        # The host's own wait must end first, since only that can name a rank on another node.
        self._fixed = mailslot, failure_address, outcome_address, int((1.1 * timeout + 1) * 1e9)

    def __call__(self, stream: int, job: int, states: int, rows: int, width: int, output: tuple[int, ...]) -> None:
        HOST_MERGE.pack_into(self._kernel.parameters, 0, *output, states, rows, width, job, *self._fixed)
        self._kernel.launch(stream, (1, 1, 1), 1024)


class MergePeers:
    """`mailboxes` holds one address for each rank, this one's at `place`. `counters` is 8 zeroed bytes."""

    def __init__(self, mailboxes: list[int], ranks: list[int], place: int, counters: Any, gpu_sharers: int) -> None:
        self._mailboxes, self._place, self._counters, gpu = mailboxes, place, counters, current_gpu()
        self._ranks, self._is_alone = ranks + [0] * (abi.MAX_PEERS - len(ranks)), gpu_sharers == 1
        self._kernel = Kernel(gpu, SOURCES / "combine.cu", "merge_peers", {}, HEAD.size + PEERS.size)
        # All blocks must be resident while they wait, and so must those of the ranks that share this GPU.
        self._most_blocks = max(gpu.multiprocessors // (2 * gpu_sharers), 1)

    def connect(self, failure_address: int, outcome_address: int, timeout: float) -> None:
        size = len(self._mailboxes)
        addresses = (
            *self._mailboxes,
            *[0] * (abi.MAX_PEERS - size),
            self._counters.ptr,
            failure_address,
            outcome_address,
        )
        limits = abi.STEP_STATE_BYTES // 4, int(timeout * 1e9)
        PEERS.pack_into(self._kernel.parameters, HEAD.size, *addresses, *limits, self._place, size, *self._ranks)

    def __call__(self, stream: int, states: int, rows: int, width: int, output: tuple[int, ...], merged: int) -> None:
        """Writes merged state rows to the address `merged` or, if that is 0, finished rows to `output`."""
        HEAD.pack_into(self._kernel.parameters, 0, *output, states, merged, rows, width, self._is_alone)
        blocks = min(divide_up(rows * width // 4, THREADS), self._most_blocks)
        self._kernel.launch(stream, (blocks, 1, 1), THREADS, start_early=True)
