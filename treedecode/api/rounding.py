"""Converts host arrays to a dtype that the kernels take, and refuses values that would overflow it."""

import ml_dtypes
import numpy as np

from ..errors import InvalidRequest
from ..kernels.abi import NUMPY_DTYPES
from .tensors import Tensor

AT_MOST_FLOAT32 = frozenset(NUMPY_DTYPES[name] for name in ("float32", "float16", "bfloat16"))


def host_queries(q: Tensor) -> np.ndarray:
    array = q.to_host()
    return array if array.dtype in AT_MOST_FLOAT32 else _rounded("q", array, "float32", not q.on_gpu)


def host_tokens(what: str, tokens: Tensor, cache_dtype: str) -> np.ndarray:
    """Returns keys or values in the cache's dtype. For an 8-bit cache they stay floats, which the kernels quantize."""
    array, target = tokens.to_host(), NUMPY_DTYPES[cache_dtype]
    if target in AT_MOST_FLOAT32:
        return array if array.dtype == target else _rounded(what, array, cache_dtype, not tokens.on_gpu)
    return array if array.dtype in AT_MOST_FLOAT32 else _rounded(what, array, "float32", not tokens.on_gpu)


def _rounded(what: str, array: np.ndarray, dtype: str, check_overflow: bool) -> np.ndarray:
    if array.dtype.kind != "f" or not array.dtype.isnative:  # ml_dtypes converts only to and from plain types.
        array = array.astype(np.float64 if array.itemsize > 4 else np.float32)
    with np.errstate(all="ignore"):
        rounded = array.astype(NUMPY_DTYPES[dtype])
        if check_overflow and not np.isfinite(rounded).all():
            overflowed = array[np.isfinite(array) & ~np.isfinite(rounded)]
            if overflowed.size:
                limit = float(ml_dtypes.finfo(NUMPY_DTYPES[dtype]).max)
                advice = "use a bfloat16 or float32 cache" if dtype == "float16" else "scale it down"
                raise InvalidRequest(
                    f"{what} holds {overflowed[0]!s}, which overflows {dtype} (at most {limit:.5g}): {advice}"
                )
    return rounded
