"""A rank that computes on a GPU."""

import functools
import logging
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from ..api.driver import Work
from ..api.options import Options
from ..api.tensors import GpuTensor, Tensor, cast_like, empty_like, from_host
from ..cache.placement import Seat
from ..cache.pool import Table
from ..cache.record import LiveShards
from ..cache.shard import Shard
from ..combine import world
from ..combine.gpu import GpuTree
from ..combine.host import HostTree
from ..combine.selection import choose_path
from ..errors import InvalidRequest, Unavailable
from ..kernels import abi
from ..kernels.cuda.attend import Attention
from ..kernels.cuda.variants import uses_tensor_cores
from ..kernels.cuda.weights import WeightsKernel
from ..kernels.layout import Layout
from ..settings import Settings
from ..sizes import format_size
from ..tracing import traced
from . import resources
from .backend import Backend, Placed, finish_on_host, store_fields, work_fields
from .cuda_folds import CudaStripedStep, Folds, HeadGroupTree
from .cuda_memory import BlockCopier, DeviceShards, DeviceTable, Staging
from .cuda_prefill import Prefill, Tree, hooks_for
from .cuda_streams import Streams

log = logging.getLogger(__name__)
MOST_DECODE_ROWS = 32  # per KV head; more go to the prefill kernels
FLOAT32 = abi.NUMPY_DTYPES["float32"]


class CudaBackend(Backend):
    def __init__(self, seat: Seat, tree: HostTree, own_tree: HostTree, settings: Settings) -> None:
        super().__init__(seat, tree, own_tree)
        topology = self.topology
        if settings.kernel not in ("auto", "portable"):
            raise InvalidRequest(f"kernel={settings.kernel} is for CPUs, and these ranks run on GPUs: add device=cpu")
        if settings.threads and topology.rank == 0:
            log.warning("threads has no effect on ranks that run on GPUs")
        launched = topology.gather(world.host_rank(), topology.host)
        by_rank = resources.choose_gpu(topology.host.rank, launched, runtime.getDeviceCount())
        self.index = by_rank if settings.gpu_index is None else settings.gpu_index
        self._callers_context = 0
        self.device = f"cuda:{self.index}"
        self.description = topology.together(self._open_device)
        self.streams, self._staging, self._table_memory = Streams(self.index), Staging(), cupy.cuda.MemoryPool()
        self._copier = BlockCopier(self.index)
        self._portable = settings.kernel == "portable"
        self.attention = Attention(self._portable)
        self._weights_kernel = functools.cache(functools.partial(WeightsKernel, self.attention.gpu, self._portable))
        self._live: list[DeviceShards] = []  # never freed: a graph may outlive its sequence
        self._first_array: GpuTensor | None = None

        bus = cupy.cuda.Device().pci_bus_id
        sharers = topology.gather(bus, topology.host).count(bus)
        self.gpu_tree = GpuTree(own_tree) if topology.size > 1 else None
        self._tree_with_spares = GpuTree(tree) if tree is not own_tree else None
        self.combine_path = "none", "there is one rank"
        if self.gpu_tree:
            self.combine_path = choose_path(topology, self.gpu_tree, settings.combine, sharers)
        self._prefill = Prefill(self, self.attention.gpu)
        self.folds, self._striped = Folds(), CudaStripedStep(self)

        free = runtime.memGetInfo()[0]
        topology.gather(None)  # nobody takes memory before all have looked
        self.capacity = (
            settings.cache_size or int(resources.MEMORY_SHARES["cuda"] * free / sharers)
        ) // abi.BLOCK_BYTES
        self._pool = topology.together(lambda: self._allocate_pool(free, sharers))
        self.pool_address = self._pool.ptr

    def _open_device(self) -> str:
        """Also leaves the GPU current, so that the caller's arrays land on it."""
        try:
            runtime.setDevice(self.index)
            properties = runtime.getDeviceProperties(self.index)
            toolkit = cupy.cuda.nvrtc.getVersion()
        except (RuntimeError, OSError) as error:
            raise Unavailable(f"cannot use GPU {self.index}: {error}") from error
        name, arch = properties["name"].decode(), 10 * properties["major"] + properties["minor"]
        if arch < 70 or arch not in cupy.cuda.nvrtc.getSupportedArchs():
            raise Unavailable(
                f"cannot compile for {name} (sm_{arch}) with CUDA {toolkit[0]}.{toolkit[1]}: treedecode needs a V100 "
                "or later, and a V100 needs the extra cuda12"
            )
        return name

    def _allocate_pool(self, free: int, sharers: int) -> Any:
        size = self.capacity * abi.BLOCK_BYTES
        try:
            return cupy.cuda.Memory(size)
        except runtime.CUDARuntimeError as error:
            raise Unavailable(
                f"cannot take a cache of {format_size(size)} on GPU {self.index}, where {format_size(free)} is free "
                f"for {sharers} rank(s): lower cache_size"
            ) from error

    def _make_current(self) -> None:
        """Remembers the caller's context. A new thread has none, and going back to its device would create one."""
        if runtime.getDevice() != self.index:
            self._callers_context = driver.ctxGetCurrent()
        runtime.setDevice(self.index)

    def _restore_context(self) -> None:
        if self._callers_context:
            driver.ctxSetCurrent(self._callers_context)
            self._callers_context = 0

    def enter(self, tensor: Tensor | None) -> None:
        self._make_current()
        if isinstance(tensor, GpuTensor):
            self._first_array, self.capturing = tensor, self.streams.follow(tensor.is_torch)
        else:
            self.capturing = self.streams.stay()
        if self.capturing and tensor is not None and (self.topology.nodes > 1 or self._tree_with_spares):
            raise InvalidRequest("a CUDA graph cannot wait for the host: capture needs all ranks on one node's GPUs")

    def leave(self) -> None:
        self._first_array = None
        if self._staging.used:
            self._staging.used = 0
            runtime.streamSynchronize(self.streams.current)
        self._restore_context()

    def synchronize(self) -> None:
        runtime.streamSynchronize(self.streams.current)

    def take(self, work: Work, dtype: str) -> Work:
        """Passes the usual works through at a glance: all arrays on this GPU, or all on the host and as stored."""
        tensors: Any = (work.q, work.k, work.v) if work.k else (work.q,)
        first, stored = self._first_array, abi.NUMPY_DTYPES[dtype]
        for tensor in tensors:
            if tensor.on_gpu:
                usual = first and tensor.device == self.index and tensor.is_torch == first.is_torch
            else:
                usual = not self.capturing and tensor.array.dtype is stored and stored.itemsize > 1
            if not usual:
                return super().take(work, dtype)
        return work

    def take_queries(self, q: Tensor) -> Tensor:
        return q if self._is_in_place("q", q) else super().take_queries(q)

    def take_tokens(self, what: str, tokens: Tensor, dtype: str) -> Tensor:
        return tokens if self._is_in_place(what, tokens) else super().take_tokens(what, tokens, dtype)

    def take_option(self, what: str, array: Tensor) -> Tensor:
        if self._is_in_place(what, array):
            return array
        return self._staging.upload(super().take_option(what, array), self.streams.current)

    def describe_option(self, array: Any) -> tuple[int, ...]:
        return array.fields

    def takes_whole(self, work: Work, layout: Layout, options: Options) -> bool:
        return _is_on_gpu(work, options) and self._suits_prefill(work.q, layout)

    def writes_weights(self, work: Work, layout: Layout, options: Options) -> bool:
        return _is_on_gpu(work, options) and self._has_prefill(layout)

    def _has_prefill(self, layout: Layout) -> bool:
        return uses_tensor_cores(layout, self.attention.gpu, self._portable) and layout.head_dim <= abi.MAX_DIM

    def _suits_prefill(self, q: Tensor, layout: Layout) -> bool:
        return self._has_prefill(layout) and q.shape[0] * q.shape[1] > MOST_DECODE_ROWS * layout.kv_heads

    def _is_in_place(self, what: str, tensor: Tensor) -> bool:
        if not isinstance(tensor, GpuTensor):
            if self.capturing:
                raise InvalidRequest(f"{what} is in host memory, which a CUDA graph would not read again")
            return False
        if tensor.device != self.index:
            raise InvalidRequest(f"{what} is on cuda:{tensor.device}, but this rank uses {self.device} (Engine.device)")
        if self._first_array is None:
            return False  # the call runs on no stream of its library, so it goes through the host
        if tensor.is_torch != self._first_array.is_torch:
            raise InvalidRequest("one call cannot mix CuPy and torch GPU arrays, whose streams differ")
        return True

    def _describe(self, tensor: Any) -> tuple[int, ...]:
        return tensor.fields if tensor.on_gpu else self._staging.put(tensor.array)

    def make_live(self, shards: list[Shard]) -> LiveShards:
        self._live.append(DeviceShards(shards, self.streams))
        return self._live[-1]

    def new_table(self) -> Table:
        return DeviceTable(self._table_memory, self.streams)

    def _block(self, index: int) -> int:
        return self.pool_address + index * abi.BLOCK_BYTES

    def copy_block(self, source: int, target: int) -> None:
        addresses = self._block(target), self._block(source)
        runtime.memcpyAsync(*addresses, abi.BLOCK_BYTES, runtime.memcpyDeviceToDevice, self.streams.current)

    def read_blocks(self, blocks: np.ndarray) -> np.ndarray:
        return self._copier.read(self.pool_address, blocks)

    def write_blocks(self, blocks: np.ndarray, contents: np.ndarray) -> None:
        self._copier.write(self.pool_address, blocks, contents)

    def store(self, shard: Shard, length: int, k: Tensor, v: Tensor) -> None:
        before, after = (shard.placement.local_tokens(stop) for stop in (length, length + k.shape[0]))
        if after > before:
            work = store_fields(shard, length, k, v, self._describe)
            self.attention.store(self.streams.current, shard.layout, self.step_fields(shard), work, after - before)

    def step(self, placed: list[Placed], options: Options, signature: int) -> tuple[Any, Any]:
        q, layout, stream = placed[0][0].q, placed[0][1].layout, self.streams.current
        (tokens, own_heads, _), width, groups = q.shape, layout.state_width, self.seat.head_groups
        if len(placed) > 1:
            tokens = sum([entry[0].q.shape[0] for entry in placed])
        if layout.striped:
            out, lse, output = self._results(q, layout, tokens, own_heads * groups, options.return_lse)
            self._striped.step(placed, options, signature, output)
            return self._like_queries(q, out, lse)

        with_spares = self._tree_with_spares and self.joins_devices(placed)
        tree: Tree | None = self._tree_with_spares if with_spares else self.gpu_tree
        if groups > 1:
            tree = self._for_own_heads(tree, own_heads, width, signature)
        is_long = tokens * own_heads > MOST_DECODE_ROWS * layout.kv_heads
        prefills = is_long and len(placed) == 1 and not self.capturing and self._suits_prefill(q, layout)
        # Spare ranks finish on the host, and all ranks must round alike.
        if tree and (with_spares or not (q.on_gpu or prefills)):
            if prefills:
                self._prefill_step(placed[0], options, signature, tree, abi.NO_OUTPUT)
            else:
                self.attend(placed, options, signature, tree.states_address)
            states = tree.merge_to_host(stream, tokens * own_heads, width)
            return finish_on_host(layout, states, q, tokens, own_heads * groups, options)
        out, lse, output = self._results(q, layout, tokens, own_heads * groups, options.return_lse)
        if prefills:
            self._prefill_step(placed[0], options, signature, tree, output)
        elif tree:
            self.attend(placed, options, signature, tree.states_address)
            tree.finish_on_gpu(stream, tokens * own_heads, width, output)
        else:
            self.attend(placed, options, signature, 0, output)
        return self._like_queries(q, out, lse)

    @traced
    def attend(
        self,
        placed: list[Placed],
        options: Options,
        signature: int,
        states: int,
        output: tuple[int, ...] = abi.NO_OUTPUT,
        stripes: int = 0,
    ) -> None:
        """Writes state rows to the address `states` or, if that is 0, finished rows to `output`."""
        q_heads, shard = placed[0][0].q.shape[1], placed[0][1]
        group = q_heads // shard.layout.kv_heads
        self.attention.attend(
            self.streams.current,
            self.capturing,
            shard.layout,
            hooks_for(options),
            self.step_fields(shard, q_heads, options, signature, len(placed)),
            work_fields(placed, self._describe)[0],
            [self.sight_fields(sight) for sight in options.sights] if options.sights else [],
            group,
            tuple([entry[0].q.shape[0] * group for entry in placed]),
            output,
            states,
            stripes,
        )

    def _for_own_heads(self, tree: Any, own_heads: int, width: int, signature: int) -> HeadGroupTree:
        room = self.folds.room(abi.STEP_STATE_BYTES // self.seat.head_groups, self.capturing)

        def widening(rows: int) -> bytes:
            return self.widening(room, rows // own_heads, own_heads, width, signature, tree.states_address)

        return HeadGroupTree(tree, self.folds, room, widening, self.seat.head_groups)

    def _prefill_step(
        self, placed: Placed, options: Options, signature: int, tree: Tree | None, output: tuple[int, ...]
    ) -> None:
        (work, shard, length, _), stream = placed, self.streams.current
        if work.k and work.v:
            self.store(shard, length, work.k, work.v)
        self._prefill.attend(stream, placed, self._staging.upload(work.q, stream), options, signature, tree, output)

    def weights(self, placed: Placed, options: Options, lse: Tensor, start: int, stop: int, hidden: int) -> np.ndarray:
        (work, shard, _, _), stream = placed, self.streams.current
        (tokens, q_heads, _), layout, placement = work.q.shape, shard.layout, shard.placement
        found, (address, *_) = self._staging.take((tokens, q_heads, stop - start), FLOAT32)
        found[...] = 0
        first, last = (placement.local_tokens(length) for length in (start, stop))
        if first < last:
            (fields,), _ = work_fields([placed], lambda q: self._staging.upload(q, stream).fields)
            target = address, self._staging.upload(lse, stream).fields[0], start, stop
            self._weights_kernel(layout, hooks_for(options)).launch(
                stream,
                (*self.step_fields(shard, q_heads, options), *fields, *self.sight_fields(options.sight), *target),
                tokens * q_heads // layout.kv_heads,
                range(first // abi.PAGE_TOKENS, placement.local_pages(stop)),
            )
            runtime.streamSynchronize(stream)
        return np.maximum(found, hidden)  # the kernel writes -1

    def write_weights(self, placed: Placed, options: Options, lse: Any, out: Any) -> None:
        self._prefill.weights(self.streams.current, placed, options, lse, out)

    def _like_queries(self, q: Tensor, out: Any, lse: Any) -> tuple[Any, Any]:
        if isinstance(q, GpuTensor):
            return (out if q.source is q.like else cast_like(q.like, out)), lse
        runtime.streamSynchronize(self.streams.current)
        self._staging.used = 0
        self.own_tree.check()
        return from_host(q.like, out.copy()), None if lse is None else from_host(q.like, lse.copy(), keep_dtype=True)

    def _results(
        self, q: Any, layout: Layout, tokens: int, heads: int, with_lse: bool
    ) -> tuple[Any, Any, tuple[int, ...]]:
        """Arrays for the output and the log-sum-exp, and their `Output` of abi.h."""
        shape = tokens, heads, layout.value_dim
        if not q.on_gpu:
            out, fields = self._staging.take(shape, q.array.dtype)
            lse, (lse_address, *_) = self._staging.take(shape[:2], FLOAT32) if with_lse else (None, (0,))
            return out, lse, (fields[0], lse_address, fields[-1], layout.value_dim)
        if q.is_torch:
            out, lse = q.source.new_empty(shape), empty_like(q.source, shape[:2], float32=True) if with_lse else None
            address, lse_address = out.data_ptr(), 0 if lse is None else lse.data_ptr()
        else:
            out, lse = cupy.ndarray(shape, q.source.dtype), cupy.ndarray(shape[:2], FLOAT32) if with_lse else None
            address, lse_address = out.data.ptr, 0 if lse is None else lse.data.ptr
        return out, lse, (address, lse_address, q.fields[-1], layout.value_dim)

    def close(self) -> None:
        self._make_current()
        runtime.deviceSynchronize()
        for tree in filter(None, (self.gpu_tree, self._tree_with_spares)):
            tree.close()
        self.attention.close()
        self._prefill.close()
        del self._staging, self._pool, self.gpu_tree, self._tree_with_spares, self._live, self.folds, self._striped
        self._table_memory.free_all_blocks()
        self._restore_context()


def _is_on_gpu(work: Work, options: Options) -> bool:
    """But for sights that are small enough to stage."""
    on_gpu = work.q.on_gpu and (work.k is None or (work.k.on_gpu and work.v is not None and work.v.on_gpu))
    staged = sum(sight.bytes for sight in options.sights if not all(a.on_gpu for a in sight[:3] if a))
    return on_gpu and staged <= abi.ATTEND_SIGHT_BYTES
