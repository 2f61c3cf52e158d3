"""The C library that is built with the package. Calls release the interpreter lock."""

import ctypes
import functools
import importlib.util
from ctypes import c_double, c_float, c_int, c_int64, c_uint, c_uint64, c_void_p

from ...errors import Unavailable

SIGNATURES = {
    "td_best_instruction_set": [],
    "td_weights": [c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, c_float, c_int, c_int],
    "td_attend": [c_void_p, c_void_p, c_void_p, c_void_p, c_int, c_int, c_int, c_void_p],
    "td_fingerprint": [c_void_p, c_void_p, c_void_p, c_void_p, c_uint64, c_int64, c_int64, c_int, c_int],
    "td_fold": [c_void_p, c_int],
    "td_store": [c_void_p, c_void_p, c_void_p, c_int],
    "td_product": [c_void_p, c_void_p, c_int, c_int],
    "td_head_norm": [c_int, c_int, c_int, c_int, c_void_p, c_void_p, c_void_p, c_void_p, c_int, c_int, c_float],
    "td_route": [c_int, c_int, c_int, c_void_p, c_void_p, c_int],
    "td_merge": [c_void_p, c_void_p, c_void_p, c_int, c_int],
    "td_finish": [c_void_p, c_int, c_int, c_void_p, c_int],
    "td_signal": [c_void_p, c_uint],
    "td_await": [c_void_p, c_uint, c_void_p, c_double],
    "td_fail": [c_void_p, c_int],
    "td_node_reduce": [c_void_p, c_int, c_int],
    "td_node_publish": [c_void_p, c_int, c_int],
}


@functools.cache
def library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("treedecode.kernels._native")
    if spec is None:
        raise Unavailable("treedecode's C library is not built: run `pip install .` in the checkout")
    loaded = ctypes.CDLL(spec.origin)
    for name, argument_types in SIGNATURES.items():
        getattr(loaded, name).argtypes = argument_types
    return loaded
