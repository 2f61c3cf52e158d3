"""A call's arrays and results as GPU kernels see them. Those on the host go through pinned memory."""

import functools
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy.cuda import runtime

from ...api.driver import Work
from ...api.tensors import HOST_CODES, GpuTensor, Tensor, empty_like
from ...errors import InvalidRequest
from ...kernels import abi
from ..arrays import Arrays
from ..fields import Fields
from .streams import Streams

FLOAT32 = abi.NUMPY_DTYPES["float32"]
Results = tuple[Any, Any, Fields]  # These are the output, the log-sum-exp or None, and their `Output` of abi.h.


class GpuArrays(Arrays):
    """Kernels read and write pinned host memory in place, which for a step is faster than any copy.
    What they read more than once is copied on to the same place in a twin on the GPU."""

    def __init__(self, device: int, streams: Streams) -> None:
        self._device, self._streams, pinned = device, streams, cupyx.empty_pinned(abi.STAGING_BYTES, np.uint8)
        self._place = functools.lru_cache(maxsize=4096)(functools.partial(_place, pinned))
        self._twin = cupy.cuda.Memory(abi.STAGING_BYTES)
        self.staged_bytes = 0  # This is set to 0 again once the stream has been waited for.
        self.first: GpuTensor | None = None  # The current call runs on the stream of this array's library.

    def take(self, work: Work, dtype: str) -> Work:
        """Passes the usual works through at a glance: all arrays on this GPU, or all on the host and as stored."""
        tensors: Any = (work.q, work.k, work.v) if work.k else (work.q,)
        first, stored = self.first, abi.NUMPY_DTYPES[dtype]
        for tensor in tensors:
            if tensor.on_gpu:
                usual = first and tensor.device == self._device and tensor.is_torch == first.is_torch
            else:
                usual = not self._streams.capturing and tensor.array.dtype is stored and stored.itemsize > 1
            if not usual:
                return super().take(work, dtype)
        return work

    def take_queries(self, q: Tensor) -> Tensor:
        return q if self._is_in_place("q", q) else super().take_queries(q)

    def take_tokens(self, what: str, tokens: Tensor, dtype: str) -> Tensor:
        return tokens if self._is_in_place(what, tokens) else super().take_tokens(what, tokens, dtype)

    def take_option(self, what: str, array: Tensor) -> Tensor:
        return array if self._is_in_place(what, array) else self.upload(super().take_option(what, array))

    def _is_in_place(self, what: str, tensor: Tensor) -> bool:
        if not isinstance(tensor, GpuTensor):
            if self._streams.capturing:
                raise InvalidRequest(f"{what} is in host memory, which a CUDA graph would not read again")
            return False
        if tensor.device != self._device:
            raise InvalidRequest(
                f"{what} is on cuda:{tensor.device}, but this rank uses cuda:{self._device} (Engine.device)"
            )
        if self.first is None:
            return False  # The call runs on no stream of its library, so it goes through the host.
        if tensor.is_torch != self.first.is_torch:
            raise InvalidRequest("one call cannot mix CuPy and torch GPU arrays, whose streams differ")
        return True

    def pinned(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[np.ndarray, Fields]:
        """Returns room for an array, and its `Array` of abi.h."""
        array, fields, self.staged_bytes = self._place(self.staged_bytes, shape, dtype)
        return array, fields

    def locate(self, tensor: Any) -> Fields:
        if tensor.on_gpu:
            return tensor.fields
        array, fields, self.staged_bytes = self._place(self.staged_bytes, tensor.shape, tensor.array.dtype)
        array[...] = tensor.array
        return fields

    def upload(self, tensor: Tensor) -> GpuTensor:
        if isinstance(tensor, GpuTensor):
            return tensor
        target = self._twin.ptr + self.staged_bytes
        source, *rest = self.locate(tensor)
        runtime.memcpyAsync(target, source, tensor.array.nbytes, runtime.memcpyHostToDevice, self._streams.current)
        return GpuTensor(None, tensor.like, False, self._device, tensor.shape, (target, *rest))

    def results(self, q: Any, shape: tuple[int, int, int], with_lse: bool) -> Results:
        """They have the library and dtype in which the kernels read `q`."""
        if not q.on_gpu:
            out, fields = self.pinned(shape, q.array.dtype)
            lse, (lse_address, *_) = self.pinned(shape[:2], FLOAT32) if with_lse else (None, (0,))
            return out, lse, (fields[0], lse_address, fields[-1], shape[2])
        if q.is_torch:
            out, lse = q.source.new_empty(shape), empty_like(q.source, shape[:2], float32=True) if with_lse else None
            address, lse_address = out.data_ptr(), 0 if lse is None else lse.data_ptr()
        else:
            out, lse = cupy.ndarray(shape, q.source.dtype), cupy.ndarray(shape[:2], FLOAT32) if with_lse else None
            address, lse_address = out.data.ptr, 0 if lse is None else lse.data.ptr
        return out, lse, (address, lse_address, q.fields[-1], shape[2])

    def close(self) -> None:
        del self._place, self._twin


def _place(pinned: np.ndarray, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> tuple[np.ndarray, Fields, int]:
    array = np.ndarray(shape, dtype, pinned, offset)
    return array, (array.ctypes.data, *array.strides, HOST_CODES[dtype]), offset + (array.nbytes + 127 & -128)
