"""Launches combine.cu and fold.cu."""

import struct
from typing import Any

from .. import abi
from ..layout import divide_up
from .compiler import SOURCES
from .launch import Kernel, current_gpu

HEAD, PEERS = struct.Struct(abi.OUTPUT + "QQ4i"), struct.Struct(abi.PEERS)
OUTPUT, FOLD = struct.Struct(abi.OUTPUT), struct.Struct(abi.FOLD)
THREADS = 256
ITEM_BYTES = {code: abi.NUMPY_DTYPES[name].itemsize for name, code in abi.DTYPE_CODES.items() if "float" in name}


def from_row(output: tuple[int, ...], row: int) -> tuple[int, ...]:
    """The part of an `Output` of abi.h that begins there."""
    address, lse, dtype, value_dim = output
    return address + row * value_dim * ITEM_BYTES[dtype], lse and lse + 4 * row, dtype, value_dim


class MergeStates:
    def __init__(self) -> None:
        self._kernel = Kernel(current_gpu(), SOURCES / "combine.cu", "merge_states", {}, HEAD.size + PEERS.size)

    def __call__(
        self, stream: int, states: int, rows: int, width: int, output: tuple[int, ...], merged: int = 0, parts: int = 1
    ) -> None:
        """Writes state rows, each merged from `parts`, to `merged` or, if that is 0, finished rows to `output`."""
        HEAD.pack_into(self._kernel.parameters, 0, *output, states, merged, rows, width, parts, 0)
        self._kernel.launch(stream, (divide_up(rows * width // 4, THREADS), 1, 1), THREADS)


class FoldStates:
    def __init__(self) -> None:
        self._kernel = Kernel(current_gpu(), SOURCES / "fold.cu", "fold", {}, OUTPUT.size + FOLD.size)

    def __call__(self, stream: int, fold: bytes, output: tuple[int, ...] = abi.NO_OUTPUT) -> None:
        """A fold to the address 0 writes finished rows to `output`."""
        self._kernel.parameters.raw = OUTPUT.pack(*output) + fold
        rows, width, _, _, _, slots = FOLD.unpack(fold)[4:10]
        warps = rows * (width - abi.STATE_TRAILER) // 4
        self._kernel.launch(stream, (divide_up(32 * warps, THREADS), slots, 1), THREADS)


class MergePeers:
    """`mailboxes` holds one address for each rank, this one's at `place`. `counters` is 8 zeroed bytes."""

    def __init__(self, mailboxes: list[int], place: int, counters: Any, gpu_sharers: int) -> None:
        self._mailboxes, self._place, self._counters, gpu = mailboxes, place, counters, current_gpu()
        self._kernel = Kernel(gpu, SOURCES / "combine.cu", "combine_peers", {}, HEAD.size + PEERS.size)
        # All blocks must be resident while they wait, and so must those of the ranks that share this GPU.
        self._most_blocks = max(gpu.multiprocessors // (2 * gpu_sharers), 1)

    def connect(self, failure_address: int, outcome_address: int, timeout: float) -> None:
        size = len(self._mailboxes)
        mailboxes = self._mailboxes + [0] * (abi.MAX_PEERS - size)
        addresses = *mailboxes, self._counters.ptr, failure_address, outcome_address
        limits = abi.STEP_STATE_BYTES // 4, int(timeout * 1e9)
        PEERS.pack_into(self._kernel.parameters, HEAD.size, *addresses, *limits, self._place, size)

    def __call__(self, stream: int, states: int, rows: int, width: int, output: tuple[int, ...], merged: int) -> None:
        """Writes merged state rows to the address `merged` or, if that is 0, finished rows to `output`."""
        HEAD.pack_into(self._kernel.parameters, 0, *output, states, merged, rows, width, 1, 0)
        blocks = min(divide_up(rows * width // 4, THREADS), self._most_blocks)
        self._kernel.launch(stream, (blocks, 1, 1), THREADS, start_early=True)
