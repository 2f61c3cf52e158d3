"""Host data as a GPU rank's kernels see it: page tables, live shards, blocks and staged arrays."""

import functools
import itertools
import struct
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy.cuda import runtime

from ..api.tensors import HOST_CODES, GpuTensor, Tensor
from ..cache.pool import Table
from ..cache.shard import Shard
from ..kernels import abi
from ..kernels.cuda.launch import beside_capture
from .cuda_streams import Streams

SHARD = struct.Struct(abi.SHARD)
LENGTH_FIELD, FAILED_FIELD = 4, 6


class DeviceTable(Table):
    """`allocator` is the engine's own: all of its work is in one order, so what it frees can be reused at once."""

    def __init__(self, allocator: cupy.cuda.MemoryPool, streams: Streams) -> None:
        super().__init__()
        self._allocator, self._streams = allocator, streams

    def _publish(self, start: int, stop: int, moved: bool) -> None:
        if moved:
            self._memory = self._allocator.malloc(self._values.nbytes)
            self.address = self._memory.ptr
        source, size = self._values[start:stop].ctypes.data, 4 * (stop - start)
        runtime.memcpyAsync(self.address + 4 * start, source, size, runtime.memcpyHostToDevice, self._streams.current)


class DeviceShards:
    """The copy of a sequence's shards that graph replays read and advance. Its address never changes."""

    def __init__(self, shards: list[Shard], streams: Streams) -> None:
        self._shards, self._streams = shards, streams
        with beside_capture():
            self._memory = cupy.cuda.Memory(len(shards) * SHARD.size)
            self._upload([shard.fields(shard.length) for shard in shards], streams.own.ptr)

    def address(self, layer: int) -> int:
        return self._memory.ptr + layer * SHARD.size

    def pull(self) -> bool:
        runtime.deviceSynchronize()  # replays may be running on any stream
        packed = np.empty(self._memory.size, np.uint8)
        runtime.memcpy(packed.ctypes.data, self._memory.ptr, packed.size, runtime.memcpyDeviceToHost)
        entries = list(SHARD.iter_unpack(packed.data))
        for shard, entry in zip(self._shards, entries, strict=True):
            shard.length = entry[LENGTH_FIELD]
        return any(entry[FAILED_FIELD] for entry in entries)

    def push(self) -> None:
        self._upload([shard.fields(shard.length) for shard in self._shards], self._streams.current)

    def retire(self) -> None:
        """Makes every later replay yield NaN, and touch no block."""
        runtime.deviceSynchronize()
        self._upload([(0,) * FAILED_FIELD + (1, 0)] * len(self._shards), self._streams.current)
        self._shards = []

    def _upload(self, entries: list[tuple[int, ...]], stream: int) -> None:
        packed = np.frombuffer(b"".join(SHARD.pack(*entry) for entry in entries), np.uint8)
        runtime.memcpyAsync(self._memory.ptr, packed.ctypes.data, packed.size, runtime.memcpyHostToDevice, stream)
        runtime.streamSynchronize(stream)


class BlockCopier:
    """Moves blocks between the pool and the host on a stream of its own, for any thread."""

    def __init__(self, device: int) -> None:
        self._device, self._stream = device, cupy.cuda.Stream(non_blocking=True)

    def read(self, pool: int, blocks: np.ndarray) -> np.ndarray:
        contents = np.empty((len(blocks), abi.BLOCK_BYTES), np.uint8)
        for on_gpu, on_host, size in self._stretches(pool, blocks, contents):
            runtime.memcpyAsync(on_host, on_gpu, size, runtime.memcpyDeviceToHost, self._stream.ptr)
        runtime.streamSynchronize(self._stream.ptr)
        return contents

    def write(self, pool: int, blocks: np.ndarray, contents: np.ndarray) -> None:
        if spare := abi.BLOCK_BYTES - contents.shape[1]:
            contents = np.pad(contents, [(0, 0), (0, spare)])
        for on_gpu, on_host, size in self._stretches(pool, blocks, contents):
            runtime.memcpyAsync(on_gpu, on_host, size, runtime.memcpyHostToDevice, self._stream.ptr)
        runtime.streamSynchronize(self._stream.ptr)

    def _stretches(self, pool: int, blocks: np.ndarray, contents: np.ndarray) -> list[tuple[int, int, int]]:
        """Adjacent blocks go in one copy."""
        runtime.setDevice(self._device)
        bounds, size = [0, *(np.flatnonzero(np.diff(blocks) != 1) + 1).tolist(), len(blocks)], abi.BLOCK_BYTES
        return [
            (pool + int(blocks[first]) * size, contents.ctypes.data + first * size, (stop - first) * size)
            for first, stop in itertools.pairwise(bounds)
        ]


class Staging:
    """Pinned host memory that kernels read and write in place, which for a step is faster than any copy.
    What they read more than once goes on to the same place in a twin on the GPU."""

    def __init__(self) -> None:
        buffer = cupyx.empty_pinned(abi.STAGING_BYTES, np.uint8)
        self._slot = functools.lru_cache(maxsize=4096)(functools.partial(_slot, buffer))
        self._twin = cupy.cuda.Memory(abi.STAGING_BYTES)
        self.used = 0  # set to 0 again once the stream has been waited for

    def take(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[np.ndarray, tuple[int, ...]]:
        """Room for an array, and its `Array` of abi.h."""
        array, fields, self.used = self._slot(self.used, shape, dtype)
        return array, fields

    def put(self, source: np.ndarray) -> tuple[int, ...]:
        array, fields, self.used = self._slot(self.used, source.shape, source.dtype)
        array[...] = source
        return fields

    def upload(self, tensor: Tensor, stream: int) -> GpuTensor:
        if isinstance(tensor, GpuTensor):
            return tensor
        target = self._twin.ptr + self.used
        source, *rest = self.put(tensor.array)
        runtime.memcpyAsync(target, source, tensor.array.nbytes, runtime.memcpyHostToDevice, stream)
        return GpuTensor(None, tensor.like, False, self._twin.device_id, tensor.shape, (target, *rest))


def _slot(buffer: np.ndarray, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> tuple[np.ndarray, Any, int]:
    array = np.ndarray(shape, dtype, buffer, offset)
    return array, (array.ctypes.data, *array.strides, HOST_CODES[dtype]), offset + (array.nbytes + 127 & -128)
