"""The shapes that kernels are timed on, and the check that comes before any timing."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from ... import Error, Sequence, Store, reference
from ...kernels.abi import NUMPY_DTYPES

K = 1024
COLD_BYTES = 1 << 30  # Calls rotate over caches of this total size, so that no processor cache can serve them.


class Case(NamedTuple):
    lengths: tuple[int, ...]
    q_heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    dtype: str = "bfloat16"
    q_tokens: int = 1

    @property
    def cache_bytes(self) -> int:
        return 2 * sum(self.lengths) * self.kv_heads * self.dim * NUMPY_DTYPES[self.dtype].itemsize

    @property
    def minimum_work(self) -> dict[str, Any]:
        """The bytes that causal attention has to move, and the operations of its two matrix products."""
        row_items = self.q_tokens * self.q_heads * self.dim
        queries_and_outputs = 2 * len(self.lengths) * row_items * NUMPY_DTYPES[self.input_dtype].itemsize
        flops = 2 * row_items * sum(2 * length - self.q_tokens for length in self.lengths)
        return {"read_bytes": self.cache_bytes + queries_and_outputs, "flops": flops}

    @property
    def copies(self) -> int:
        return min(max(COLD_BYTES // self.cache_bytes, 2), 32)

    @property
    def input_dtype(self) -> str:
        return self.dtype if NUMPY_DTYPES[self.dtype].itemsize > 1 else "bfloat16"

    @property
    def geometry(self) -> dict[str, Any]:
        return {"kv_heads": self.kv_heads, "head_dim": self.dim, "dtype": self.dtype}

    @property
    def spans(self) -> list[slice]:
        return [slice(*pair) for pair in itertools.pairwise(itertools.accumulate(self.lengths, initial=0))]

    def filled(self, store: Store, k: Any, v: Any, **keywords: Any) -> Sequence:
        seq = store.create(**self.geometry, **keywords)
        seq.append(k, v)
        return seq

    def random(self, rng: Any, *shape: int) -> Any:
        """`rng` is NumPy's or CuPy's. Not every CuPy can cast to bfloat16, so there it takes the upper halves."""
        values = rng.standard_normal((*shape, self.dim), np.float32)
        if self.input_dtype == "bfloat16" and not isinstance(values, np.ndarray):
            return values.view(np.uint16)[..., 1::2].copy().view(NUMPY_DTYPES["bfloat16"])
        return values.astype(NUMPY_DTYPES[self.input_dtype])


CASES = {
    "gqa-4k": Case((4 * K,)),
    "gqa-16k": Case((16 * K,)),
    "gqa-128k": Case((128 * K,)),
    "gqa-1m": Case((K * K,)),
    "mha-80k": Case((80 * K,), 16, 16),
    "g7-128k": Case((128 * K,), 28, 4),
    "d64-128k": Case((128 * K,), 64, 8, 64),
    "ragged": Case((64 * K, 32 * K, 16 * K, 8 * K, *[4 * K] * 4, *[K] * 8)),
    "draft4-128k": Case((128 * K,), q_tokens=4),
    "fp8-128k": Case((128 * K,), dtype="float8_e4m3"),
    "int8-128k": Case((128 * K,), dtype="int8"),
    "f16-128k": Case((128 * K,), dtype="float16"),
    "f32-128k": Case((128 * K,), dtype="float32"),
}
VARIANT_CASES = {
    "variants-4k": Case((4 * K,)),
    "variants-16k": Case((16 * K,)),
    "variants-128k": Case((128 * K,)),
    "window-1m": Case((K * K,)),
    "latent-128k": Case((128 * K,), 16, 1, 576),  # These are DeepSeek-V3's 128 heads, split eight ways.
}
# Each query token belongs to a fork of its own.
FORK_CASES = {"forks8-32k": Case((32 * K,), q_tokens=8), "forks32-32k": Case((32 * K,), q_tokens=32)}
PREFILL_CASES = {
    "1k": Case((K,), q_tokens=K),
    "8k": Case((8 * K,), q_tokens=8 * K),
    "32k": Case((32 * K,), q_tokens=32 * K),
    "4k-after-128k": Case((132 * K,), q_tokens=4 * K),
    "256k": Case((256 * K,), q_tokens=256 * K),
    "d64-8k": Case((8 * K,), 64, 8, 64, q_tokens=8 * K),
    "d256-8k": Case((8 * K,), 16, 8, 256, q_tokens=8 * K),
    "int8-8k": Case((8 * K,), dtype="int8", q_tokens=8 * K),
}
TRAFFIC_CASES = {name: case for name, case in (CASES | PREFILL_CASES).items() if len(case.lengths) == 1}


def checked_error(method: str, result: Any, expected: np.ndarray, dtype: str, slack: int = 1) -> float:
    error = reference.relative_error(result, expected)
    if not error < slack * reference.ERROR_BOUNDS[dtype]:
        raise Error(f"{method} is wrong by {error:.1e} in its worst row, so its time would mean nothing")
    return error
