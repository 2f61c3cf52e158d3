"""The shapes that kernels are timed on, and the check that comes before any timing."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from ... import Error, Sequence, Store, reference
from ...kernels.abi import MAX_DIM, NUMPY_DTYPES

K = 1024
COLD_BYTES = 1 << 30  # Calls rotate over caches of this total size, so that no processor cache can serve them.


class Case(NamedTuple):
    lengths: tuple[int, ...]
    q_heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    dtype: str = "bfloat16"
    q_tokens: int = 1
    own_value_dim: int = 0  # If this is 0, the values have the keys' dim.

    @property
    def value_dim(self) -> int:
        return self.own_value_dim or self.dim

    @property
    def is_latent(self) -> bool:
        return self.dim > MAX_DIM

    @property
    def cache_bytes(self) -> int:
        dims = self.dim + (0 if self.is_latent else self.value_dim)
        return sum(self.lengths) * self.kv_heads * dims * NUMPY_DTYPES[self.dtype].itemsize

    @property
    def minimum_work(self) -> dict[str, Any]:
        """The bytes that causal attention has to move, and the operations of its two matrix products."""
        row_items = self.q_tokens * self.q_heads * (self.dim + self.value_dim)
        queries_and_outputs = len(self.lengths) * row_items * NUMPY_DTYPES[self.input_dtype].itemsize
        flops = row_items * sum(2 * length - self.q_tokens for length in self.lengths)
        return {"read_bytes": self.cache_bytes + queries_and_outputs, "flops": flops}

    @property
    def copies(self) -> int:
        return min(max(COLD_BYTES // self.cache_bytes, 2), 32)

    @property
    def input_dtype(self) -> str:
        return self.dtype if NUMPY_DTYPES[self.dtype].itemsize > 1 else "bfloat16"

    @property
    def geometry(self) -> dict[str, Any]:
        dims = {"head_dim": self.dim, "value_dim": self.value_dim, "values_in_keys": self.is_latent}
        return {"kv_heads": self.kv_heads, "dtype": self.dtype} | dims

    @property
    def spans(self) -> list[slice]:
        return [slice(*pair) for pair in itertools.pairwise(itertools.accumulate(self.lengths, initial=0))]

    def filled(self, store: Store, k: Any, v: Any, **keywords: Any) -> Sequence:
        seq = store.create(**self.geometry, **keywords)
        seq.append(k, None if self.is_latent else v)
        return seq

    def random(self, rng: Any, *shape: int) -> Any:
        """`rng` is NumPy's or CuPy's. Not every CuPy can cast to bfloat16, so there it takes the upper halves."""
        values = rng.standard_normal((*shape, self.dim), np.float32)
        if self.input_dtype == "bfloat16" and not isinstance(values, np.ndarray):
            return values.view(np.uint16)[..., 1::2].copy().view(NUMPY_DTYPES["bfloat16"])
        return values.astype(NUMPY_DTYPES[self.input_dtype])


MQA_LENGTHS = {"16k": 16 * K, "200k": 200 * K, "1m": K * K}
CASES = {
    "gqa-4k": Case((4 * K,)),
    "gqa-16k": Case((16 * K,)),
    "gqa-128k": Case((128 * K,)),
    "gqa-1m": Case((K * K,)),
    "mha-80k": Case((80 * K,), 16, 16),
    "g7-128k": Case((128 * K,), 28, 4),
    "d64-128k": Case((128 * K,), 64, 8, 64),
    "ragged": Case((64 * K, 32 * K, 16 * K, 8 * K, *[4 * K] * 4, *[K] * 8)),
    **{f"draft{tokens}-128k": Case((128 * K,), q_tokens=tokens) for tokens in (4, 8, 16, 32, 64)},
    "draft8-4k": Case((4 * K,), q_tokens=8),
    # One KV head is what each of eight ranks holds once the heads are cut.
    **{f"mqa{heads}-{name}": Case((tokens,), heads, 1) for heads in (4, 16) for name, tokens in MQA_LENGTHS.items()},
    "latent-128k": Case((128 * K,), 16, 1, 576, own_value_dim=512),  # These are DeepSeek-V3's heads, cut eight ways.
    "latent128-128k": Case((128 * K,), 128, 1, 576, own_value_dim=512),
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
}
# Each query token belongs to a fork of its own.
FORK_CASES = {f"forks{count}-{size}k": Case((size * K,), q_tokens=count) for size in (32, 128) for count in (8, 32)}
PREFILL_CASES = {
    "1k": Case((K,), q_tokens=K),
    "8k": Case((8 * K,), q_tokens=8 * K),
    "16k": Case((16 * K,), q_tokens=16 * K),
    "32k": Case((32 * K,), q_tokens=32 * K),
    "4k-after-128k": Case((132 * K,), q_tokens=4 * K),
    "640-after-128k": Case((128 * K + 640,), q_tokens=640),  # A server prefills such chunks beside its streams.
    "256k": Case((256 * K,), q_tokens=256 * K),
    "d64-8k": Case((8 * K,), 64, 8, 64, q_tokens=8 * K),
    "d256-8k": Case((8 * K,), 16, 8, 256, q_tokens=8 * K),
    "int8-8k": Case((8 * K,), dtype="int8", q_tokens=8 * K),
    "d64-16k": Case((16 * K,), 64, 8, 64, q_tokens=16 * K),
    "d96-16k": Case((16 * K,), 32, 32, 96, q_tokens=16 * K),
    "d192-16k": Case((16 * K,), 16, 16, 192, q_tokens=16 * K, own_value_dim=128),
    "d256-16k": Case((16 * K,), 16, 2, 256, q_tokens=16 * K),
    "d512-16k": Case((16 * K,), 16, 2, 512, q_tokens=16 * K),
    "latent-16k": Case((16 * K,), 16, 1, 576, q_tokens=16 * K, own_value_dim=512),
    "int8-16k": Case((16 * K,), dtype="int8", q_tokens=16 * K),
    "fp8-16k": Case((16 * K,), dtype="float8_e4m3", q_tokens=16 * K),
}
TRAFFIC_CASES = {name: case for name, case in (CASES | PREFILL_CASES).items() if len(case.lengths) == 1}


def checked_error(method: str, result: Any, expected: np.ndarray, dtype: str, slack: int = 1) -> float:
    error = reference.relative_error(result, expected)
    if not error < slack * reference.ERROR_BOUNDS[dtype]:
        raise Error(f"{method} is wrong by {error:.1e} in its worst row, so its time would mean nothing")
    return error
