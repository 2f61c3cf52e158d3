"""Makes and converts a benchmark's arrays, which are NumPy's on the CPU and CuPy's on the current GPU."""

import importlib
import itertools
import math
import sys
from typing import Any

import numpy as np

from ...kernels.abi import NUMPY_DTYPES
from .cases import Case


def array_module(device: str) -> Any:
    return importlib.import_module("numpy" if device == "cpu" else "cupy")


def random_inputs(case: Case, device: str) -> list[Any]:
    """Returns q, k and v as [tokens, heads, dim], with all sequences end to end."""
    rng, keys = array_module(device).random.default_rng(0), (sum(case.lengths), case.kv_heads)
    q, k = case.random(rng, len(case.lengths) * case.q_tokens, case.q_heads), case.random(rng, *keys)
    v = k if case.is_latent else case.random(rng, *keys)
    return [
        q,
        k,
        v if case.value_dim == case.dim else v.view(np.uint8)[..., : case.value_dim * v.itemsize].copy().view(v.dtype),
    ]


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
    """Returns float64 causal attention [sequence, token, head, dim], which would take the host minutes."""
    import cupy

    queries = _widened(q).reshape(len(q), case.q_tokens, case.kv_heads, -1, case.dim) * case.dim**-0.5
    out = cupy.empty((*queries.shape[:-1], case.value_dim))
    for (index, span), head in itertools.product(enumerate(case.spans), range(case.kv_heads)):
        keys, own = _widened(k[span, head]), queries[index, :, head]
        scores = (own.reshape(-1, case.dim) @ keys.T).reshape(*own.shape[:2], -1)
        for later in range(1, case.q_tokens):
            scores[-1 - later, :, -later:] = -np.inf
        weights = cupy.exp(scores - scores.max(axis=2, keepdims=True)).reshape(-1, len(keys))
        sums = weights @ _widened(v[span, head]) / weights.sum(axis=1, keepdims=True)
        out[index, :, head] = sums.reshape(*own.shape[:2], -1)
    return out.reshape(len(q), case.q_tokens, case.q_heads, -1).get()


def read_all(tensor: Any) -> None:
    """Reads a torch tensor at the speed of memory. A CPU needs several streams for that, which a product has."""
    numbers = tensor.view(-1).view(sys.modules["torch"].float32)
    if numbers.is_cuda:
        numbers.sum().item()
    else:
        rows = numbers.view(-1, math.gcd(len(numbers), 4096))
        rows.mv(rows.new_ones(rows.shape[1]))
