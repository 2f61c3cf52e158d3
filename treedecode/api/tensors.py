"""Gives NumPy, CuPy and torch arrays one interface. It never imports CuPy or torch, but uses the caller's import."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from ..errors import InvalidRequest
from ..kernels.abi import DTYPE_CODES, NUMPY_DTYPES

# The kernels read and write these dtypes. Other float dtypes are converted to float32.
KERNEL_DTYPES = {NUMPY_DTYPES[name]: name for name in ("float32", "float16", "bfloat16", "float64")}
KERNEL_CODES = {dtype: DTYPE_CODES[name] for dtype, name in KERNEL_DTYPES.items()}
HOST_CODES = KERNEL_CODES | {np.dtype(name): DTYPE_CODES[name] for name in ("bool", "int32")}  # Options need two more.


class HostTensor:
    """An array in host memory. `like` is the caller's array, whose library, device and dtype the results take."""

    __slots__ = ("array", "like", "shape")
    on_gpu = False

    def __init__(self, array: np.ndarray, like: Any) -> None:
        self.array, self.like, self.shape = array, like, array.shape

    @property
    def fields(self) -> tuple[int, ...]:
        return self.array.ctypes.data, *self.array.strides, HOST_CODES[self.array.dtype]

    def tokens(self, start: int, stop: int) -> "HostTensor":
        return HostTensor(self.array[start:stop], self.like)

    def heads(self, span: slice) -> "HostTensor":
        return HostTensor(self.array[:, span], self.like)

    def unstack(self) -> "list[Tensor]":
        return [HostTensor(array, self.like) for array in self.array]

    def to_host(self) -> np.ndarray:
        return self.array


class GpuTensor:
    """A strided view of GPU memory, which `source` keeps alive. `fields` is its `Array` of abi.h."""

    __slots__ = ("device", "fields", "index", "is_torch", "like", "shape", "source")
    on_gpu = True

    def __init__(
        self,
        source: Any,
        like: Any,
        is_torch: bool,
        device: int,
        shape: tuple[int, ...],
        fields: tuple[int, ...],
        index: tuple[Any, ...] = (),
    ) -> None:
        self.source, self.like, self.is_torch = source, like, is_torch
        self.device, self.shape, self.fields = device, shape, fields
        self.index = index  # These subscripts lead from `source` to this view. Only `to_host` applies them.

    def _view(self, offset: int, shape: tuple[int, ...], subscript: Any) -> "GpuTensor":
        fields = self.fields[0] + offset * self.fields[1], *self.fields[-1 - len(shape) :]
        return GpuTensor(self.source, self.like, self.is_torch, self.device, shape, fields, (*self.index, subscript))

    def tokens(self, start: int, stop: int) -> "GpuTensor":
        stop = min(stop, self.shape[0])
        return self._view(start, (stop - start, *self.shape[1:]), slice(start, stop))

    def heads(self, span: slice) -> "GpuTensor":
        shape = self.shape[0], span.stop - span.start, *self.shape[2:]
        fields, index = (self.fields[0] + span.start * self.fields[2], *self.fields[1:]), (slice(None), span)
        return GpuTensor(self.source, self.like, self.is_torch, self.device, shape, fields, (*self.index, index))

    def unstack(self) -> "list[Tensor]":
        return [self._view(i, self.shape[1:], i) for i in range(self.shape[0])]

    def to_host(self) -> np.ndarray:
        view = self.source
        for subscript in self.index:
            view = view[subscript]
        return _torch_to_numpy(view.cpu()) if self.is_torch else view.get()


Tensor = HostTensor | GpuTensor


_readers: dict[type, Callable[[str, Any], Tensor]] = {}


def as_tensor(what: str, array: Any) -> Tensor:
    return (_readers.get(type(array)) or find_reader(what, type(array)))(what, array)


def find_reader(what: str, kind: type) -> Callable[[str, Any], Tensor]:
    """Returns the function that reads arrays of this type, and refuses any other type."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if issubclass(kind, np.ma.MaskedArray):
        raise InvalidRequest(f"{what} is a masked array, whose mask would be ignored: pass a plain one")
    if issubclass(kind, np.ndarray):
        _readers[kind] = _from_numpy if kind is np.ndarray else lambda what, array: _from_numpy(what, np.asarray(array))
    elif torch and issubclass(kind, torch.Tensor):
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # type: ignore[attr-defined]
            raise InvalidRequest(f"{what} is a {kind.__name__}, which only stands for its values: pass a plain tensor")
        for dtype, name in KERNEL_DTYPES.items():
            _torch_dtypes[getattr(torch, name)] = DTYPE_CODES[name], dtype.itemsize
        _readers[kind] = _from_torch
    elif cupy and issubclass(kind, cupy.ndarray):
        _readers[kind] = _from_cupy
    else:
        raise InvalidRequest(f"{what} must be a NumPy, CuPy or torch array, not {kind.__name__}")
    return _readers[kind]


def _from_numpy(what: str, array: np.ndarray) -> Tensor:
    if array.dtype not in KERNEL_CODES:
        _check_float(what, array.dtype)
    return HostTensor(array, array)


def _from_cupy(what: str, array: Any) -> Tensor:
    source, code = array, KERNEL_CODES.get(array.dtype)
    if code is None:
        _check_float(what, array.dtype)
        source, code = array.astype(np.float32), DTYPE_CODES["float32"]
    data = source.data
    return GpuTensor(source, array, False, data.device_id, source.shape, (data.ptr, *source.strides, code))


def _check_float(what: str, dtype: np.dtype) -> None:
    if dtype.kind != "f" and not (dtype.type.__module__ == ml_dtypes.__name__ and "float" in dtype.name):
        raise InvalidRequest(f"{what} must hold floating-point numbers, not dtype {dtype}")


_torch_dtypes: dict[Any, tuple[int, int]] = {}  # It maps each dtype to its code and its size in bytes.


def _from_torch(what: str, array: Any) -> Tensor:
    source = array
    try:
        if array.dtype not in _torch_dtypes or array.is_neg():
            if not array.is_floating_point():
                raise InvalidRequest(f"{what} must hold floating-point numbers, not dtype {array.dtype}")
            source = (array if array.dtype in _torch_dtypes else array.float()).resolve_neg()
        pointer, is_cuda = source.data_ptr(), source.is_cuda
        if not (pointer and (is_cuda or source.is_cpu)):
            check_dense(what, array)
        if not is_cuda:
            return HostTensor(_torch_to_numpy(source), array)
        code, item_bytes = _torch_dtypes[source.dtype]
        fields = pointer, *[stride * item_bytes for stride in source.stride()], code
        return GpuTensor(source, array, True, source.get_device(), source.shape, fields)
    except InvalidRequest:
        raise
    except (RuntimeError, TypeError, ValueError) as error:  # Looking for the cause only now keeps the usual path fast.
        check_dense(what, array)
        raise InvalidRequest(f"{what} is a tensor that torch cannot convert: {error}") from error


def check_dense(what: str, tensor: Any) -> None:
    """Refuses a torch tensor whose values are not a strided array in the memory of the CPU or an NVIDIA GPU."""
    if tensor.is_nested:
        raise InvalidRequest(f"{what} is a nested tensor: pass a plain one, or for a batch the list from unbind()")
    if tensor.layout != sys.modules["torch"].strided:
        raise InvalidRequest(f"{what} has the layout {tensor.layout}: convert it with to_dense()")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise InvalidRequest(f"{what} is on the torch device {tensor.device}: move it to the CPU or an NVIDIA GPU")
    with contextlib.suppress(RuntimeError, ValueError):
        if tensor.data_ptr() or not tensor.numel():
            return
    raise InvalidRequest(f"{what} is a tensor without storage, as under vmap or once its storage is freed")


def _torch_to_numpy(tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy(force=tensor.requires_grad)


def kind_of(like: Any) -> tuple[Any, ...]:
    """Arrays of the same kind can share one result array."""
    return type(like), like.dtype, like.device


def empty_like(like: Any, shape: tuple[int, ...], float32: bool = False) -> Any:
    """Returns a new array with the library and device of `like`, and with its dtype unless `float32` is set."""
    if isinstance(like, np.ndarray):
        return np.empty(shape, np.float32 if float32 else like.dtype)
    if hasattr(like, "new_empty"):
        return like.new_empty(shape, dtype=sys.modules["torch"].float32 if float32 else None)
    with like.device:
        return sys.modules["cupy"].empty(shape, np.float32 if float32 else like.dtype)


def zeros_beside(tensor: Tensor, shape: tuple[int, ...]) -> Any:
    """Returns zeros on the device and in the dtype in which the kernels read `tensor`."""
    if isinstance(tensor, HostTensor):
        return np.zeros(shape, tensor.array.dtype)
    if tensor.is_torch:
        return tensor.source.new_zeros(shape)
    with tensor.source.device:
        return sys.modules["cupy"].zeros(shape, tensor.source.dtype)


def from_host(like: Any, result: np.ndarray, keep_dtype: bool = False) -> Any:
    """Gives `result` the library, device and, unless `keep_dtype` is set, dtype of `like`. It may share its memory."""
    if isinstance(like, np.ndarray):
        return result if keep_dtype or result.dtype == like.dtype else result.astype(like.dtype)
    if hasattr(like, "new_empty"):
        torch = sys.modules["torch"]
        is_bfloat16 = result.dtype == NUMPY_DTYPES["bfloat16"]
        tensor = (
            torch.from_numpy(result.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(result)
        )
        return tensor.to(like.device, None if keep_dtype else like.dtype)
    with like.device:
        return sys.modules["cupy"].asarray(result if keep_dtype else result.astype(like.dtype))


def cast_like(like: Any, result: Any) -> Any:
    """Converts a GPU result to the dtype of `like`, which the kernels may not support."""
    return result.to(like.dtype) if hasattr(like, "new_empty") else result.astype(like.dtype, copy=False)
