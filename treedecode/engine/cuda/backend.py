"""Runs steps on a GPU: chooses the kernels, merges over the shards, and hands back the results."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from cupy.cuda import runtime

from ...api.driver import Work
from ...api.options import Options
from ...api.tensors import GpuTensor, Tensor, cast_like, from_host
from ...cache.shard import Shard
from ...comm.cuda.group import GpuGroup
from ...comm.cuda.groups import GpuGroups
from ...comm.groups import Axes
from ...comm.host import HostGroup
from ...comm.mesh import Mesh
from ...errors import InvalidRequest
from ...kernels import abi
from ...kernels.cpu import attend as cpu_kernels
from ...kernels.cuda.attend import Attention
from ...kernels.cuda.choice import Path, choose_path
from ...kernels.cuda.variants import Gpu, uses_tensor_cores
from ...kernels.layout import Layout
from ...settings import Settings
from ..backend import Backend, Entries
from ..fields import Fields
from ..step import Step
from .arrays import GpuArrays, Results
from .decode import Decode
from .device import Device
from .entries import EntryPool
from .memory import GpuMemory
from .prefill import Prefill
from .runs import find_sharing, runs_for
from .streams import Streams
from .striping import GpuStripedAttention

log = logging.getLogger(__name__)


class CudaBackend(Backend):
    memory: GpuMemory
    arrays: GpuArrays

    def __init__(self, mesh: Mesh, own: Axes[HostGroup], mixed: Axes[HostGroup], settings: Settings) -> None:
        super().__init__(mesh, own, mixed)
        if settings.kernel not in ("auto", "portable"):
            raise InvalidRequest(f"kernel={settings.kernel} is for CPUs, and these ranks run on GPUs: add device=cpu")
        if settings.threads and self.topology.rank == 0:
            log.warning("threads has no effect on ranks that run on GPUs")
        self.gpu = gpu = Device(self.topology, settings.gpu_index)
        self.device, self.description, self.streams = f"cuda:{gpu.index}", gpu.name, Streams(gpu.index)
        self.sharers = gpu.sharers
        self.arrays, self.attention = GpuArrays(gpu.index, self.streams), Attention(settings.kernel == "portable")
        self.groups = GpuGroups(own.ranks, settings.combine, gpu.sharers)
        self.groups.open(own.shards)
        self.groups.open(mixed.shards, mesh.has_spares)
        self.combine_path, self._entries = self.groups.path, EntryPool(self.streams)
        self.memory = GpuMemory(self.topology, gpu, self.streams, settings.cache_size)
        self._decode = Decode(self.attention, self.memory, self.arrays, self.streams)
        self._prefill = Prefill(self._decode, merges=mixed.ranks.size > 1)
        self._striped = GpuStripedAttention(self, self._decode)
        gpus = {Gpu(*fields) for fields in self.topology.gather(self.attention.gpu)}
        self._path = functools.lru_cache(1024)(functools.partial(choose_path, gpus, self.attention.portable))

    def enter(self, tensor: Tensor | None) -> None:
        self.gpu.enter()
        if isinstance(tensor, GpuTensor):
            self.arrays.first = tensor
            self.capturing = self.streams.capturing = self.streams.follow(tensor.is_torch)
        else:
            self.capturing = self.streams.capturing = self.streams.stay()
        if self.capturing and tensor is not None and self.mesh.has_spares:
            raise InvalidRequest("a CUDA graph cannot wait for ranks that run on CPUs")

    def leave(self) -> None:
        self.arrays.first = None
        if self.arrays.staged_bytes:
            self.arrays.staged_bytes = 0
            self.memory.synchronize()
        self.gpu.leave()

    def open_group(self, group: HostGroup, for_prefill: bool = False) -> None:
        self.groups.open(group)
        if for_prefill and (on_gpu := self.groups.of[group]) and not on_gpu.nccl:
            from ...comm.cuda.nccl import connect_nccl  # This loads the library.

            on_gpu.nccl = connect_nccl(group.topology, self.sharers)

    def nccl_of(self, group: HostGroup) -> Any:
        return (on_gpu := self.groups.of[group]) and on_gpu.nccl

    def can_shrink(self) -> bool:
        return self.memory.is_default_size and not self._entries.all  # A graph holds the pool's address.

    def shrink(self, capacity: int, kept_blocks: int) -> None:
        self.memory.shrink(capacity, kept_blocks)
        self._prefill.kernel.cache_clear()  # They hold the pool's address too.

    def serve_replays(self) -> None:
        if self.groups.proxy.jobs:
            self.groups.proxy.serve(self.streams.current)

    def wait_for_replays(self) -> None:
        runtime.deviceSynchronize()  # They may be running on any stream.

    def new_entries(self, count: int, initial: Callable[[int], bytes] | None = None) -> Entries:
        return self._entries.take(count, initial)

    def takes_whole(self, work: Work, layout: Layout, options: Options) -> bool:
        head_rows = work.q.shape[0] * work.q.shape[1] // layout.kv_heads
        return _is_on_gpu(work, options) and self._path(layout, (head_rows,), False) is Path.PREFILL

    def writes_weights(self, work: Work, layout: Layout, options: Options) -> bool:
        has_kernel = uses_tensor_cores(layout, self.attention.gpu, self.attention.portable)
        return has_kernel and max(layout.stored_dims) <= abi.WIDE_DIM and _is_on_gpu(work, options)

    def store(self, shard: Shard, row: int, length: int, k: Tensor, v: Tensor) -> None:
        self._decode.store(shard, row, length, k, v)

    def run(self, step: Step) -> tuple[Any, Any]:
        q, layout, shards = step.q, step.layout, self.groups.of[self.axes[step.mesh].shards]
        hints = find_sharing(step) if len(step.slots) > 1 else None
        path, attention = self._path(layout, step.head_rows, hints is not None), self._decode.run
        if path is not Path.DECODE:
            attention = self._attention_on(path, step, hints)
        if self.mesh.has_spares and self.needs_spares(step):  # They finish on the host, and all must round alike.
            return self._finish_on_host(step, attention, self.groups.of[self.mixed.shards])
        if shards and path in (Path.DECODE, Path.RUNS) and not (q.on_gpu or step.gathers_heads):
            return self._finish_on_host(step, attention, shards)
        out, lse, output = self.arrays.results(q, (step.tokens, step.heads, layout.value_dim), step.options.return_lse)
        attention(step, shards, output)
        if step.gathers_heads:
            out, lse, _ = self._gather_heads_on_gpu(step, output)
        if isinstance(q, GpuTensor):
            return (out if q.source is q.like else cast_like(q.like, out)), lse
        return self._wait_for(q, out, lse)

    def _attention_on(self, path: Path, step: Step, hints: list[int] | None) -> Callable[..., None]:
        if path is Path.RUNS:
            return functools.partial(self._decode.run, runs=runs_for(self._prefill, step, hints))
        return self._prefill.run if path is Path.PREFILL else self._striped.run

    def _finish_on_host(self, step: Step, attention: Any, shards: GpuGroup | None) -> tuple[Any, Any]:
        assert shards
        attention(step, shards, abi.NO_OUTPUT)
        states = shards.merge_to_host(self.streams.current, step.tokens * step.heads, step.layout.state_width)
        return self.deliver_from_host(
            step, self.mixed, *cpu_kernels.finish(step.layout, states, step.tokens, step.heads)
        )

    def _gather_heads_on_gpu(self, step: Step, own: Fields) -> Results:
        shape = step.tokens, step.heads * step.mesh.head_groups, step.layout.value_dim
        whole = self.arrays.results(step.q, shape, step.options.return_lse)
        (own_out, own_lse, dtype, _), (out, lse, _, _) = own, whole[2]
        self._gather_columns(step, (own_out, 0, dtype, step.heads * shape[2]), out)
        if lse:
            self._gather_columns(step, (own_lse, 0, abi.DTYPE_CODES["float32"], step.heads), lse)
        return whole

    def _gather_columns(self, step: Step, own: Fields, target: int) -> None:
        """This is a sum in which one rank of each head group fills that group's columns."""
        (address, _, dtype, columns), mesh, group = own, step.mesh, self.groups.of[self.own.ranks]
        assert group
        addends = abi.Addends(address, dtype, step.tokens, mesh.head_group * columns, columns * mesh.leads_group)
        group.sum(self.streams.current, addends, (target, 0, dtype, columns * mesh.head_groups), step.signature)

    def sum(self, group: HostGroup, addends: Any) -> Any:
        (rows, columns), on_gpu = addends.shape, self.groups.of[group]
        assert on_gpu
        total, (address, *_, dtype) = addends.source.new_empty(addends.shape), addends.fields
        output = total.data_ptr(), 0, dtype, columns
        on_gpu.sum(self.streams.current, abi.Addends(address, dtype, rows, 0, columns), output, signature=rows)
        return total

    def _wait_for(self, q: Tensor, out: np.ndarray, lse: np.ndarray | None) -> tuple[Any, Any]:
        self.memory.synchronize()
        self.arrays.staged_bytes = 0
        self.own.ranks.faults.check()
        return from_host(q.like, out.copy()), None if lse is None else from_host(q.like, lse.copy(), keep_dtype=True)

    def weights(self, step: Step, lse: Tensor, start: int, stop: int, hidden: int) -> np.ndarray:
        return self._decode.weights(step, lse, start, stop, hidden)

    def write_weights(self, step: Step, lse: Any, out: Any) -> None:
        self._prefill.weights(step, lse, out)

    def close(self) -> None:
        """Left to the garbage collector, freeing GPU memory could fall into a caller's capture, and spoil it."""
        self.gpu.enter()
        runtime.deviceSynchronize()
        for part in (self.groups, self.attention, self._prefill, self.arrays, self._entries, self.memory):
            part.close()
        del self.groups, self._striped
        self.gpu.leave()


def _is_on_gpu(work: Work, options: Options) -> bool:
    """Masks on the host do not count against that while they are small enough to stage."""
    on_gpu = work.q.on_gpu and (work.k is None or (work.k.on_gpu and work.v is not None and work.v.on_gpu))
    staged = sum(masking.bytes for masking in options.maskings if not all(a.on_gpu for a in masking[:3] if a))
    return on_gpu and staged <= abi.ATTEND_MASKING_BYTES
