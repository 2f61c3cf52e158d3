"""`treedecode demo` times a decode step on random data and checks its result."""

import statistics
import time
from typing import Annotated

import numpy as np
import typer
from rich.progress import track

from .. import reference
from ..api.sequence import Sequence
from ..errors import Error
from ..kernels.abi import NUMPY_DTYPES
from ..service.spawn import spawn
from ..sizes import format_size
from . import flags
from .output import err, out, print_topology

Q_HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128  # This is the shape of Llama 3 8B.
CHUNK_TOKENS = 2048


def demo(
    ranks: flags.Ranks = 2,
    tokens: Annotated[int, typer.Option(min=1, help="Tokens in the cache.")] = 65536,
    steps: Annotated[int, typer.Option(min=1, help="Decode steps to time.")] = 50,
    dtype: Annotated[str, typer.Option(help="float32, float16, bfloat16, int8 or float8_e4m3.")] = "bfloat16",
    device: flags.Device = "auto",
    cache_size: flags.CacheSize = None,
    ranks_per_node: flags.RanksPerNode = None,
) -> None:
    """Start a few ranks, fill a long cache, decode, and check the result against float64."""
    rng = np.random.default_rng(0)
    with spawn(ranks, device=device, cache_size=cache_size, ranks_per_node=ranks_per_node) as store:
        seq = store.create(kv_heads=KV_HEADS, head_dim=HEAD_DIM, dtype=dtype)
        seq.reserve(tokens + steps + 1)  # A cache that is too small is refused before the long fill.
        for start in track(range(0, tokens, CHUNK_TOKENS), f"Filling {tokens:,} tokens", console=err):
            seq.append(*_random(rng, seq, 2, min(CHUNK_TOKENS, tokens - start), KV_HEADS))
        times = []
        for _ in range(steps + 1):  # The first step compiles the kernels.
            (q,), (k, v) = _random(rng, seq, 1, 1, Q_HEADS), _random(rng, seq, 2, 1, KV_HEADS)
            start_time = time.perf_counter()
            result = seq.decode(q, k, v)
            times.append(time.perf_counter() - start_time)
        stats, stored = store.stats(), seq.read()
    error = reference.relative_error(result, reference.attention(q, *stored)[0])

    print_topology(stats)
    seconds, size = statistics.median(times[1:]), 2 * stored[0].size * NUMPY_DTYPES[seq.dtype].itemsize
    out.print(f"cache: {tokens:,} tokens, {Q_HEADS}/{KV_HEADS} heads of {HEAD_DIM}, {seq.dtype}, {format_size(size)}")
    out.print(f"time per step: {seconds * 1e3:.3f} ms, round trip included (median of {steps})")
    out.print(f"bandwidth: {size / seconds / 1e9:.1f} GB/s")
    bound = reference.ERROR_BOUNDS[seq.dtype]
    out.print(f"error against float64: {error:.1e} (relative L2; the bound is {bound:.0e})")
    if not error < bound:
        raise Error("the result is outside its error bound")


def _random(rng: np.random.Generator, seq: Sequence, arrays: int, tokens: int, heads: int) -> np.ndarray:
    values = rng.standard_normal((arrays, tokens, heads, HEAD_DIM), np.float32)
    return values.astype(NUMPY_DTYPES[seq.dtype if seq.dtype.startswith(("float32", "float16")) else "bfloat16"])
