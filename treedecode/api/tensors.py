"""One view of NumPy, CuPy and torch arrays. Neither CuPy nor torch is imported: a caller who has their arrays has."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

from ..errors import InvalidRequest
from ..kernels.abi import DTYPE_CODES, NUMPY_DTYPES

# Kernels read and write these; other float types go through float32.
KERNEL_DTYPES = {NUMPY_DTYPES[name]: name for name in ("float32", "float16", "bfloat16", "float64")}


class HostTensor:
    """An array in host memory. `like` is what the caller passed, and so what results must resemble."""

    __slots__ = ("array", "like", "shape")
    on_gpu = False

    def __init__(self, array: np.ndarray, like: Any) -> None:
        self.array, self.like, self.shape = array, like, array.shape

    def tokens(self, start: int, stop: int) -> "HostTensor":
        return HostTensor(self.array[start:stop], self.like)

    def unstack(self) -> "list[Tensor]":
        return [HostTensor(array, self.like) for array in self.array]

    def to_host(self) -> np.ndarray:
        return self.array


class GpuTensor:
    """A strided view of GPU memory, which `source` keeps alive. Strides are in bytes."""

    __slots__ = ("address", "device", "dtype", "index", "is_torch", "like", "shape", "source", "strides")
    on_gpu = True

    def __init__(
        self,
        source: Any,
        like: Any,
        is_torch: bool,
        device: int,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: str,
        index: tuple[Any, ...] = (),
    ) -> None:
        self.source, self.like, self.is_torch, self.device = source, like, is_torch, device
        self.address, self.shape, self.strides, self.dtype = address, shape, strides, dtype
        self.index = index  # the subscripts that lead from `source` to this view, applied only if it is downloaded

    def _view(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], subscript: Any) -> "GpuTensor":
        address, index = self.address + offset * self.strides[0], (*self.index, subscript)
        return GpuTensor(self.source, self.like, self.is_torch, self.device, address, shape, strides, self.dtype, index)

    def tokens(self, start: int, stop: int) -> "GpuTensor":
        stop = min(stop, self.shape[0])
        return self._view(start, (stop - start, *self.shape[1:]), self.strides, slice(start, stop))

    def unstack(self) -> "list[Tensor]":
        return [self._view(i, self.shape[1:], self.strides[1:], i) for i in range(self.shape[0])]

    def fields(self) -> tuple[int, ...]:
        """As an `Array` of abi.h."""
        return self.address, *self.strides, DTYPE_CODES[self.dtype]

    def to_host(self) -> np.ndarray:
        view = self.source
        for subscript in self.index:
            view = view[subscript]
        return _torch_to_numpy(view.cpu(), self.dtype) if self.is_torch else view.get()


Tensor = HostTensor | GpuTensor


def as_tensor(what: str, array: Any) -> Tensor:
    if isinstance(array, np.ndarray):
        if array.dtype not in KERNEL_DTYPES:
            _check_float(what, array.dtype)
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise InvalidRequest(f"{what} is a masked array, whose mask would be ignored: pass a plain one")
        return HostTensor(array, array)
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(array, torch.Tensor):
        return _from_torch(what, array)
    if cupy and isinstance(array, cupy.ndarray):
        source = array
        if array.dtype not in KERNEL_DTYPES:
            _check_float(what, array.dtype)
            source = array.astype(np.float32)
        data, dtype = source.data, KERNEL_DTYPES[source.dtype]
        return GpuTensor(source, array, False, data.device_id, data.ptr, source.shape, source.strides, dtype)
    raise InvalidRequest(f"{what} must be a NumPy, CuPy or torch array, not {type(array).__name__}")


def _check_float(what: str, dtype: np.dtype) -> None:
    if dtype.kind != "f" and not (dtype.type.__module__ == ml_dtypes.__name__ and "float" in dtype.name):
        raise InvalidRequest(f"{what} must hold floating-point numbers, not dtype {dtype}")


_torch_dtypes: dict[Any, tuple[str, int]] = {}


def _from_torch(what: str, array: Any) -> Tensor:
    if not _torch_dtypes:
        torch = sys.modules["torch"]
        _torch_dtypes.update({getattr(torch, name): (name, dtype.itemsize) for dtype, name in KERNEL_DTYPES.items()})
    source = array
    if array.dtype not in _torch_dtypes:
        if not array.is_floating_point():
            raise InvalidRequest(f"{what} must hold floating-point numbers, not dtype {array.dtype}")
        source = array.float()
    dtype, item_bytes = _torch_dtypes[source.dtype]
    if source.is_cuda:
        strides = tuple([stride * item_bytes for stride in source.stride()])
        return GpuTensor(source, array, True, source.get_device(), source.data_ptr(), source.shape, strides, dtype)
    if not source.is_cpu:
        raise InvalidRequest(f"{what} is on the torch device {source.device}: move it to the CPU or an NVIDIA GPU")
    return HostTensor(_torch_to_numpy(source, dtype), array)


def _torch_to_numpy(tensor: Any, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        return tensor.detach().view(sys.modules["torch"].int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def kind_of(like: Any) -> tuple[Any, ...]:
    """Arrays of one kind can share a result."""
    return type(like), like.dtype, like.device


def empty_like(like: Any, shape: tuple[int, ...], float32: bool = False) -> Any:
    """A new array with the library and device of `like`, and its dtype unless `float32`."""
    if isinstance(like, np.ndarray):
        return np.empty(shape, np.float32 if float32 else like.dtype)
    if hasattr(like, "new_empty"):
        return like.new_empty(shape, dtype=sys.modules["torch"].float32 if float32 else None)
    with like.device:
        return sys.modules["cupy"].empty(shape, np.float32 if float32 else like.dtype)


def from_host(like: Any, result: np.ndarray, float32: bool = False) -> Any:
    """`result`, which nobody else holds, as `empty_like` would have made it."""
    if isinstance(like, np.ndarray):
        return result if float32 or result.dtype == like.dtype else result.astype(like.dtype)
    if hasattr(like, "new_empty"):
        torch = sys.modules["torch"]
        is_bfloat16 = result.dtype == NUMPY_DTYPES["bfloat16"]
        tensor = (
            torch.from_numpy(result.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(result)
        )
        return tensor.to(like.device, torch.float32 if float32 else like.dtype)
    with like.device:
        return sys.modules["cupy"].asarray(result if float32 else result.astype(like.dtype))


def cast_like(like: Any, result: Any) -> Any:
    """A GPU result in the dtype of `like`, which the kernels could not write themselves."""
    return result.to(like.dtype) if hasattr(like, "new_empty") else result.astype(like.dtype)
