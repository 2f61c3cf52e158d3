"""A checksum of named tensors that does not depend on how they are cut into slices.

Each element's bits are multiplied by a key for the tensor's name and by a key for its index along each axis, and all
products are added modulo 2**64. The keys are pseudo-random, so two sets of weights collide about once in 2**30 times.
That guards against mistakes, not against forgery. Named documents store these sums, so the keys must never change.
"""

import functools
import hashlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from ..kernels.cpu import library

MODULUS = 1 << 64


class Fingerprint:
    """Ranks may each add their own slices. The sum of their values, modulo `MODULUS`, is that of the whole tensors."""

    def __init__(self) -> None:
        self._totals: dict[Any, Any] = {}  # Each device has its own, so that only `value` waits for a GPU.

    def add(self, name: str, tensor: Any, offsets: Sequence[int] | None = None) -> None:
        """`offsets` is the index of the slice's first element in the whole tensor, with one number for each axis."""
        factor = xxhash.xxh3_64_intdigest(f"{name} {tensor.dtype}".encode()) | 1
        tensor = torch.atleast_1d(tensor.detach()).contiguous()
        if not (tensor.is_cuda and _has_cupy()):
            tensor = tensor.cpu()
        if not tensor.numel():
            return
        device = tensor.device
        *leading, (first, columns) = zip(offsets or [0] * tensor.ndim, tensor.shape, strict=True)
        axes = [_keys(axis + 1, start, count, device) for axis, (start, count) in enumerate(leading)]
        row_keys = functools.reduce(torch.kron, axes or [_keys(1, 0, 1, device)])
        element_bytes = min(tensor.element_size(), 4)
        words = tensor.element_size() // element_bytes  # A wider element counts as several columns.
        column_keys = _keys(0, first * words, columns * words, device)
        if device not in self._totals:
            self._totals[device] = torch.zeros((), dtype=torch.int64, device=device)
        addresses = (array.data_ptr() for array in (tensor, row_keys, column_keys, self._totals[device]))
        fields = *addresses, factor, len(row_keys), len(column_keys)
        if tensor.is_cuda:
            from ..kernels.cuda.fingerprint import launch

            launch(device.index, torch.cuda.current_stream(device).cuda_stream, element_bytes, fields)
        else:
            library().td_fingerprint(*fields, element_bytes, torch.get_num_threads())

    def value(self) -> int:
        return sum(total.item() for total in self._totals.values()) % MODULUS


@functools.cache
def _has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


@functools.lru_cache(maxsize=64)
def _keys(table: int, start: int, count: int, device: Any) -> Any:
    """Returns odd keys. Table 0 is for columns, and has 32 bits because CPUs multiply those in vectors."""
    dtype = np.dtype("<i8" if table else "<i4")
    stream = hashlib.shake_128(bytes([table])).digest((start + count) * dtype.itemsize)
    return torch.tensor(np.frombuffer(stream, dtype)[start:] | 1, device=device)
