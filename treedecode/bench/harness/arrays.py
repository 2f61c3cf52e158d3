"""Makes and converts a benchmark's arrays, which are NumPy's on the CPU and CuPy's on the current GPU."""

import importlib
import itertools
from typing import Any

import numpy as np

from ...kernels.abi import NUMPY_DTYPES
from .cases import Case


def array_module(device: str) -> Any:
    return importlib.import_module("numpy" if device == "cpu" else "cupy")


def random_inputs(case: Case, device: str) -> list[Any]:
    """Returns q, k and v as [tokens, heads, dim], with all sequences end to end."""
    rng, keys = array_module(device).random.default_rng(0), (sum(case.lengths), case.kv_heads)
    return [case.random(rng, *shape) for shape in ((len(case.lengths) * case.q_tokens, case.q_heads), keys, keys)]


def to_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.view(np.uint16).get().view(array.dtype)


def to_torch(array: Any) -> Any:
    import torch

    return torch.from_dlpack(array.view(np.int16)).view(getattr(torch, array.dtype.name))


def _widened(array: Any) -> Any:
    if array.dtype == NUMPY_DTYPES["bfloat16"]:
        array = (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float64)


def gpu_reference(case: Case, q: Any, k: Any, v: Any) -> np.ndarray:
    """Returns float64 attention of each sequence's last query, which would take the host minutes."""
    import cupy

    queries = _widened(q)[:, -1].reshape(len(q), case.kv_heads, -1, case.dim) * case.dim**-0.5
    out = cupy.empty_like(queries)
    for (index, span), head in itertools.product(enumerate(case.spans), range(case.kv_heads)):
        scores = queries[index, head] @ _widened(k[span, head]).T
        weights = cupy.exp(scores - scores.max(axis=1, keepdims=True))
        out[index, head] = weights @ _widened(v[span, head]) / weights.sum(axis=1, keepdims=True)
    return out.reshape(len(q), case.q_heads, case.dim).get()
