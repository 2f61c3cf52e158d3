"""Runs steps with the C kernels."""

import logging
import os
from typing import Any

import numpy as np

from ...api.driver import Work
from ...api.options import Options
from ...api.tensors import HostTensor, Tensor
from ...cache.shard import Shard
from ...comm.groups import Axes
from ...comm.host import HostGroup
from ...comm.mesh import Mesh
from ...comm.topology import Topology
from ...errors import InvalidRequest
from ...kernels import abi
from ...kernels.cpu import attend as kernels
from ...kernels.cpu import library
from ...kernels.folding import Fold
from ...kernels.layout import Layout
from ...settings import Settings
from ...tracing import traced
from .. import resources
from ..arrays import Arrays
from ..backend import Backend
from ..fields import masking_fields, step_fields, store_fields, work_fields
from ..step import Step
from ..striping import StripedAttention
from .memory import HostMemory

log = logging.getLogger(__name__)
UNMERGED_STATE_BYTES = 16 << 20  # Where no merge limits them, larger slices leave threads idle less often.


class CpuBackend(Backend):
    device = "cpu"
    combine_path = "host", "the ranks run on CPUs"
    memory: HostMemory

    def __init__(self, mesh: Mesh, own: Axes[HostGroup], mixed: Axes[HostGroup], settings: Settings) -> None:
        super().__init__(mesh, own, mixed)
        if settings.combine == "peer":
            raise InvalidRequest("combine=peer joins GPUs, and these ranks run on CPUs: use combine=auto")
        self.instruction_set = self.topology.together(lambda: _instruction_set(settings.kernel))
        self.threads = _threads(self.topology, settings.threads)
        self.description = f"{self.threads} thread(s) with {self.instruction_set}"
        self.memory, self.arrays = HostMemory(self.topology, settings.cache_size), Arrays()
        self._striped, self._scratch = CpuStripedAttention(self), np.empty(0, np.float32)

    def store(self, shard: Shard, row: int, length: int, k: Tensor, v: Tensor) -> None:
        kernels.store(shard.layout, *store_fields(self.memory.address, shard, row, length, k, v), self.threads)

    def takes_whole(self, work: Work, layout: Layout, options: Options) -> bool:
        """That is so where the threads can write the caller's result themselves."""
        in_place = isinstance(work.q, HostTensor) and work.q.array.dtype == np.float32
        return in_place and work.later is not None and work.q.shape[0] > 0 and not options.maskings

    def run(self, step: Step) -> tuple[Any, Any]:
        groups, layout = (
            self.mixed if self.mesh.has_spares and self.needs_spares(step) else self.axes[step.mesh],
            step.layout,
        )
        if self.mesh.is_spare and groups is self.own:
            return None, None
        out = np.empty((step.tokens, step.heads, layout.value_dim), np.float32)
        lse, row_bytes = np.empty(out.shape[:2], np.float32), 4 * layout.state_width
        most_rows = (abi.STEP_STATE_BYTES if groups.shards.size > 1 else UNMERGED_STATE_BYTES) // row_bytes
        if layout.striped:
            self._striped.run(step, out.reshape(lse.size, -1), lse.reshape(-1))
        elif lse.size <= most_rows:
            self._attend_and_merge(step, groups.shards, out, lse)
        else:
            for tokens, part in step.slices(most_rows):
                self._attend_and_merge(part, groups.shards, out[tokens], lse[tokens])
        return self.deliver_from_host(step, groups, out, lse)

    def _attend_and_merge(self, step: Step, group: HostGroup, out: np.ndarray, lse: np.ndarray) -> None:
        states = group.slot_address if group.size > 1 else self.scratch(UNMERGED_STATE_BYTES // 4)
        self.attend(step, states)
        if group.size > 1:
            group.merge(lse.size, step.layout.state_width)
            states = group.result_address
        kernels.finish_into(step.layout, states, out, lse, self.threads)

    @traced
    def attend(self, step: Step, states: int, stripes: int = 0) -> None:
        fields = step_fields(self.memory.address, step), work_fields(step.slots)
        maskings = [masking_fields(masking) for masking in step.options.maskings]
        kernels.attend(step.layout, *fields, maskings, self.instruction_set, self.threads, states, stripes)

    def scratch(self, floats: int) -> int:
        """Returns an address for states that do not go straight into a merge."""
        if len(self._scratch) < floats:
            self._scratch = np.empty(floats, np.float32)
        return self._scratch.ctypes.data

    def weights(self, step: Step, lse: Tensor, start: int, stop: int, hidden: int) -> np.ndarray:
        found = np.zeros((step.tokens, step.heads, stop - start), np.float32)
        self._weigh(step, lse, found, start, hidden)
        return found

    def write_weights(self, step: Step, lse: Tensor, out: Tensor) -> None:
        self._weigh(step, lse, out.to_host(), start=0, hidden=0)

    def _weigh(self, step: Step, lse: Tensor, found: np.ndarray, start: int, hidden: int) -> None:
        by_row = np.ascontiguousarray(lse.to_host())
        fields = (
            step_fields(self.memory.address, step),
            work_fields(step.slots)[0],
            masking_fields(step.options.masking),
        )
        target = found.ctypes.data, by_row.ctypes.data, start, start + found.shape[2]
        kernels.weights(step.layout, *fields, target, hidden, self.instruction_set, self.threads)

    def can_shrink(self) -> bool:
        return self.memory.is_default_size

    def shrink(self, capacity: int, kept_blocks: int) -> None:
        self.memory.capacity = capacity  # Blocks that are never written take no memory.

    def close(self) -> None:
        del self.memory.blocks, self._striped


class CpuStripedAttention(StripedAttention):
    def __init__(self, backend: CpuBackend) -> None:
        super().__init__(backend)
        self._backend, self._group, self._threads = backend, backend.own.shards, backend.threads

    def run(self, step: Step, out: np.ndarray, lse: np.ndarray) -> None:
        def finish(fold: Fold, first_row: int) -> None:
            library().td_fold(fold.pack(self._group.slot_address), self._threads)
            rows = slice(first_row, first_row + len(fold.rows))
            kernels.finish_into(step.layout, self._group.slot_address, out[rows], lse[rows], self._threads)

        self.fold_all(step, finish)

    def attend(self, step: Step, stripes: int) -> int:
        states = self._backend.scratch(stripes * step.tokens * step.heads * step.layout.state_width)
        self._backend.attend(step, states, stripes)
        return states

    def merge(self, fold: Fold) -> int:
        library().td_fold(fold.pack(self._group.slot_address), self._threads)
        self._group.merge(fold.leaves.slots * len(fold.rows), fold.width)
        return self._group.result_address


def _instruction_set(wanted: str) -> str:
    supported = kernels.supported_instruction_sets()
    if wanted != "auto" and wanted not in supported:
        raise InvalidRequest(f"kernel={wanted} needs instructions that this CPU lacks; it has {', '.join(supported)}")
    return supported[-1] if wanted == "auto" else wanted


def _threads(topology: Topology, wanted: int | None) -> int:
    everyones = topology.host_cores
    cores = everyones[topology.host.rank]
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
