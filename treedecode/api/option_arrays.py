"""The arrays that options take, which unlike queries, keys and values may be lists, and hold integers or booleans."""

from typing import Any

import numpy as np

from ..errors import InvalidRequest
from ..kernels.abi import DTYPE_CODES
from .tensors import GpuTensor, HostTensor, Tensor, as_tensor, find_reader


def as_option(what: str, value: Any, kinds: str, inspect: bool = True, finite: bool = False) -> Tensor:
    """An option's array or list, whose dtype must be among `kinds`: bool, integer or float.

    Floats on the host must not be NaN or +inf, nor, with `finite`, -inf.
    """
    if isinstance(value, list | tuple):
        try:
            value = np.array(value, np.int64 if kinds == "integer" and not value else None)
        except ValueError as error:
            raise InvalidRequest(f"{what} must be an array, or a list whose rows are equally long") from error
        value = value.astype(np.float64) if kinds == "float" and value.dtype.kind == "i" else value
    find_reader(what, type(value))
    name = str(value.dtype).removeprefix("torch.")
    kind = "bool" if name == "bool" else "integer" if "int" in name else "float"
    if kind not in kinds:
        raise InvalidRequest(f"{what} must have a {kinds} dtype, not {name}")
    tensor = as_tensor(what, value) if kind == "float" else _from_integers(what, value, name)
    if inspect and kind == "float" and isinstance(tensor, HostTensor) and tensor.array.size:
        low, high = float(tensor.array.min()), float(tensor.array.max())
        if not (high < 3.5e38 and (low > -3.5e38 or not finite)):
            raise InvalidRequest(f"{what} must hold finite numbers{'' if finite else ' or -inf'}, not {low} to {high}")
    return tensor


def _from_integers(what: str, array: Any, name: str) -> Tensor:
    is_torch = hasattr(array, "is_cuda")
    if isinstance(array, np.ndarray) or (is_torch and not array.is_cuda):
        return HostTensor(np.asarray(array), array)
    if name not in ("bool", "int32", "int64"):
        raise InvalidRequest(f"{what} on a GPU must be int32 or int64, not {name}")
    if is_torch:
        fields = array.data_ptr(), *[stride * array.element_size() for stride in array.stride()], DTYPE_CODES[name]
        return GpuTensor(array, array, True, array.get_device(), array.shape, fields)
    fields = array.data.ptr, *array.strides, DTYPE_CODES[name]
    return GpuTensor(array, array, False, array.data.device_id, array.shape, fields)


def item_bytes(option: Tensor) -> int:
    """Of an option's array as a step carries it: `host_option` leaves only bool, int32 and float32."""
    is_bool = option.fields[-1] == DTYPE_CODES["bool"] if isinstance(option, GpuTensor) else option.array.dtype == bool
    return 1 if is_bool else 4


def host_option(option: Tensor) -> np.ndarray:
    array = option.to_host()
    with np.errstate(over="ignore"):  # a huge negative mask means -inf anyway
        return array.astype({"b": bool, "i": np.int32, "u": np.int32}.get(array.dtype.kind, np.float32), copy=False)
