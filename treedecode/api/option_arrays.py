"""Reads the arrays of options. Unlike queries, keys and values, they may be lists, and hold integers or booleans."""

from typing import Any

import numpy as np

from .. import checks
from ..errors import InvalidRequest
from ..kernels.abi import DTYPE_CODES
from .tensors import GpuTensor, HostTensor, Tensor, as_tensor, check_dense, find_reader

KINDS = {"bool": "bool"} | {f"{sign}int{bits}": "integer" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def as_option(what: str, value: Any, kinds: str, check_values: bool = True, finite: bool = False) -> Tensor:
    """Reads an option's array or list. `kinds` names the dtypes that it may have: bool, integer or float.

    Floats on the host must not be NaN or +inf. With `finite`, they must not be -inf either.
    """
    if isinstance(value, list | tuple):
        if np.ma.MaskedArray in map(type, value):
            raise InvalidRequest(f"{what} holds a masked array, whose mask would be ignored: pass plain ones")
        try:
            value = np.array(value, np.int64 if kinds == "integer" and not value else None)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InvalidRequest(f"{what} must be an array, or a list of numbers in equally long rows") from error
        if value.dtype == object:
            raise InvalidRequest(f"{what} must hold numbers that fit 64 bits, not {checks.shown(value.tolist())}")
        value = value.astype(np.float64) if kinds == "float" and value.dtype.kind in "iu" else value
    find_reader(what, type(value))
    name = getattr(value.dtype, "name", None) or str(value.dtype).removeprefix("torch.")
    if (kind := KINDS.get(name, "float")) not in kinds:
        raise InvalidRequest(f"{what} must have {'an' if kinds == 'integer' else 'a'} {kinds} dtype, not {name}")
    tensor = as_tensor(what, value) if kind == "float" else _from_integers(what, value, name)
    if check_values and kind == "float" and isinstance(tensor, HostTensor) and tensor.array.size:
        low, high = float(tensor.array.min()), float(tensor.array.max())
        if not (high < 3.5e38 and (low > -3.5e38 or not finite)):
            raise InvalidRequest(f"{what} must hold finite numbers{'' if finite else ' or -inf'}, not {low} to {high}")
    return tensor


def _from_integers(what: str, array: Any, name: str) -> Tensor:
    if is_torch := hasattr(array, "is_cuda"):
        check_dense(what, array)
    if isinstance(array, np.ndarray) or (is_torch and not array.is_cuda):
        return HostTensor(array.numpy(force=True) if is_torch else np.asarray(array), array)
    if name not in ("bool", "int32", "int64"):
        raise InvalidRequest(f"{what} on a GPU must be int32 or int64, not {name}")
    if is_torch:
        fields = array.data_ptr(), *[stride * array.element_size() for stride in array.stride()], DTYPE_CODES[name]
        return GpuTensor(array, array, True, array.get_device(), array.shape, fields)
    fields = array.data.ptr, *array.strides, DTYPE_CODES[name]
    return GpuTensor(array, array, False, array.data.device_id, array.shape, fields)


def item_bytes(option: Tensor) -> int:
    """Returns the size of an element in a step, where `host_option` has made it a bool, an int32 or a float32."""
    is_bool = option.fields[-1] == DTYPE_CODES["bool"] if isinstance(option, GpuTensor) else option.array.dtype == bool
    return 1 if is_bool else 4


def host_option(option: Tensor) -> np.ndarray:
    array = option.to_host()
    with np.errstate(over="ignore"):  # A huge negative mask means -inf anyway.
        return array.astype({"b": bool, "i": np.int32, "u": np.int32}.get(array.dtype.kind, np.float32), copy=False)
