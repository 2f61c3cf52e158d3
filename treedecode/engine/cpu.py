"""A rank that computes on its cores."""

import contextlib
import logging
import mmap
import os
from typing import Any

import numpy as np

from ..api.driver import Work
from ..api.options import Options
from ..api.slicing import query_slices
from ..api.tensors import HOST_CODES, HostTensor, Tensor, from_host
from ..cache.pool import Table
from ..cache.shard import Shard
from ..combine.host import HostTree
from ..combine.topology import Topology
from ..errors import InvalidRequest, Unavailable
from ..kernels import abi
from ..kernels.cpu import attend as kernels
from ..kernels.layout import Layout
from ..settings import Settings
from ..sizes import format_size
from . import resources
from .backend import Backend, Placed, finish_on_host, store_fields, work_fields

log = logging.getLogger(__name__)
DEFAULT_MEMORY_SHARE = 0.5
LONE_STATE_BYTES = 16 << 20  # with no tree to fit, larger slices leave threads idle less often


class CpuBackend(Backend):
    device = "cpu"
    combine_path = "host", "the ranks run on CPUs"

    def __init__(self, topology: Topology, tree: HostTree, settings: Settings) -> None:
        super().__init__(topology, tree, settings)
        if settings.combine == "peer":
            raise InvalidRequest("combine=peer joins GPUs, and these ranks run on CPUs: use combine=auto")
        self.instruction_set = topology.together(lambda: _instruction_set(settings.kernel))
        self.threads = _threads(topology, settings.threads)
        self.description = f"{self.threads} thread(s) with {self.instruction_set}"
        self.capacity = _cache_bytes(topology, settings.cache_size) // abi.BLOCK_BYTES
        self.blocks = topology.together(lambda: _reserve_blocks(self.capacity))
        self.pool_address = self.blocks.ctypes.data

    def new_table(self) -> Table:
        return Table()

    def copy_block(self, source: int, target: int) -> None:
        self.blocks[target] = self.blocks[source]

    def read_blocks(self, blocks: np.ndarray) -> np.ndarray:
        return self.blocks[blocks]

    def write_blocks(self, blocks: np.ndarray, contents: np.ndarray) -> None:
        self.blocks[blocks, : contents.shape[1]] = contents

    def take_tokens(self, what: str, tokens: Tensor, dtype: str) -> Tensor:
        array = super().take_tokens(what, tokens, dtype).to_host()
        return HostTensor(array if array.strides[2] == array.itemsize else np.ascontiguousarray(array), tokens.like)

    def store(self, shard: Shard, length: int, k: Tensor, v: Tensor) -> None:
        kernels.store(
            shard.layout, self.step_fields(shard.layout), store_fields(shard, length, k, v, _describe), self.threads
        )

    def takes_whole(self, work: Work, layout: Layout, options: Options) -> bool:
        """Where the threads can write the caller's result themselves."""
        in_place = isinstance(work.q, HostTensor) and work.q.array.dtype == np.float32
        return in_place and work.later is not None and work.q.shape[0] > 0 and not options.sights

    def step(self, placed: list[Placed], options: Options, signature: int) -> tuple[Any, Any]:
        q, layout = placed[0][0].q, placed[0][1].layout
        if 4 * q.shape[0] * q.shape[1] * layout.state_width > abi.STEP_STATE_BYTES:
            return self._step_in_slices(placed[0], options, signature)
        states, tokens = self._merged_states(placed, options, signature, self.tree.slot_address)
        return finish_on_host(layout, states, q, tokens, options, self.threads)

    def _merged_states(self, placed: list[Placed], options: Options, signature: int, states: int) -> tuple[int, int]:
        """Their address and their query tokens. Unless the rank is alone, `states` must be its slot in the tree."""
        q_heads, layout = placed[0][0].q.shape[1], placed[0][1].layout
        works, tokens = work_fields(placed, _describe)
        step = self.step_fields(layout, q_heads, options, signature, len(works))
        sights = [self.sight_fields(sight) for sight in options.sights]
        kernels.attend(layout, step, works, sights, self.instruction_set, self.threads, states)
        if self.topology.size == 1:
            return states, tokens
        self.tree.combine(tokens * q_heads, layout.state_width)
        return self.tree.result_address, tokens

    def _step_in_slices(self, placed: Placed, options: Options, signature: int) -> tuple[Any, Any]:
        work, shard, length, _ = placed
        (tokens, q_heads, _), layout = work.q.shape, shard.layout
        out, lse = np.empty((tokens, q_heads, layout.value_dim), np.float32), np.empty((tokens, q_heads), np.float32)
        room = np.empty(LONE_STATE_BYTES // 4, np.float32) if self.topology.size == 1 else self.tree.slot
        for rows, piece, _ in query_slices(work, options, room.size // layout.state_width):
            states, _ = self._merged_states([(piece, shard, length, 0)], options, signature, room.ctypes.data)
            kernels.finish_into(layout, states, out[rows], lse[rows], self.threads)
        return from_host(work.q.like, out), from_host(work.q.like, lse, keep_dtype=True) if options.return_lse else None

    def weights(self, placed: Placed, options: Options, lse: Tensor, start: int, stop: int) -> np.ndarray:
        q, layout = placed[0].q, placed[1].layout
        found, by_row = np.zeros((*q.shape[:2], stop - start), np.float32), np.ascontiguousarray(lse.to_host())
        step, (work,) = self.step_fields(layout, q.shape[1], options), work_fields([placed], _describe)[0]
        sight = self.sight_fields(options.sight)
        kernels.weights(layout, step, work, sight, (found.ctypes.data, by_row.ctypes.data, start, stop), self.threads)
        return found

    def describe_option(self, array: Any) -> tuple[int, ...]:
        return _describe(array)

    def close(self) -> None:
        del self.blocks


def _describe(tensor: HostTensor) -> tuple[int, ...]:
    array = tensor.array
    return array.ctypes.data, *array.strides, HOST_CODES[array.dtype]


def _instruction_set(wanted: str) -> str:
    supported = kernels.supported_instruction_sets()
    if wanted != "auto" and wanted not in supported:
        raise InvalidRequest(f"kernel={wanted} needs instructions that this CPU lacks; it has {', '.join(supported)}")
    return supported[-1] if wanted == "auto" else wanted


def _threads(topology: Topology, wanted: int | None) -> int:
    cores = sorted(os.sched_getaffinity(0))
    everyones = topology.gather(cores, topology.host)
    share = resources.share_of_cores(cores, everyones, resources.cpu_quota())
    used, machine = len(set().union(*everyones)), os.cpu_count() or 1
    if topology.host.rank == 0 and used < machine:
        log.info(
            "rank %d may run on %d core(s), and its node's ranks on %d of %d; threads are fitted to that. "
            "To lift it, use `mpirun --bind-to none` or `srun --cpus-per-task`",
            *(topology.rank, len(cores), used, machine),
        )
    if wanted and wanted > share:
        log.warning("rank %d runs %d threads on a share of %d core(s), which is slow", topology.rank, wanted, share)
    return wanted or share


def _cache_bytes(topology: Topology, wanted: int | None) -> int:
    free = min(topology.gather(resources.free_host_memory(), topology.host)) // topology.host.size
    if wanted and wanted > free:
        sizes = format_size(wanted), format_size(free)
        log.warning("cache_size is %s but only %s is free per rank: filling the cache may get the job killed", *sizes)
    return wanted or int(DEFAULT_MEMORY_SHARE * free)


def _reserve_blocks(count: int) -> np.ndarray:
    """Address space only: the system supplies pages as they are first written."""
    try:
        memory = mmap.mmap(-1, count * abi.BLOCK_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        size = format_size(count * abi.BLOCK_BYTES)
        raise Unavailable(f"cannot reserve a cache of {size} ({error.strerror}): lower cache_size") from error
    with contextlib.suppress(OSError):  # huge pages are only faster, and not every system has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8).reshape(count, abi.BLOCK_BYTES)
