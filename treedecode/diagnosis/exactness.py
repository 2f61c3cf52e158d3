"""Compares every kernel and every way of merging with attention in float64."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import reference
from ..api.geometry import CACHE_DTYPES
from ..engine.engine import Engine
from ..kernels.abi import NUMPY_DTYPES, PAGE_TOKENS, STRIPES
from ..kernels.cpu.attend import supported_instruction_sets

Q_HEADS, KV_HEADS, HEAD_DIM, PREFILL_TOKENS = 8, 2, 64, 40


def paths(on_gpus: bool, ranks_share_a_node: bool) -> list[tuple[str, str]]:
    """Returns the combinations of --kernel and --combine to check."""
    if not on_gpus:
        return [(kernel, "host") for kernel in supported_instruction_sets()]
    return [("auto", "host"), ("portable", "host"), *[("auto", "peer")] * ranks_share_a_node]


def errors(engine: Engine) -> Iterator[tuple[str, float]]:
    """Yields each case's name, and its error as a fraction of the error allowed."""
    ranks = len(engine.stats()["ranks"])
    for dtype in CACHE_DTYPES:
        yield dtype, _worst_error(engine, 2 * ranks * PAGE_TOKENS + 7, dtype=dtype)
    if ranks <= STRIPES:
        yield "reproducible", _worst_error(engine, STRIPES * PAGE_TOKENS + 7, dtype="float16", reproducible=True)


def _worst_error(engine: Engine, tokens: int, dtype: str, **keywords: Any) -> float:
    """Returns the worst error of a prefill, a decode step and a batch, as a fraction of the bound."""
    rng, seq = np.random.default_rng(0), engine.create(kv_heads=KV_HEADS, head_dim=HEAD_DIM, dtype=dtype, **keywords)
    rounding = NUMPY_DTYPES["bfloat16" if dtype == "bfloat16" else "float16"]

    def random_qkv(count: int) -> Any:
        shapes = [(count, heads, HEAD_DIM) for heads in (Q_HEADS, KV_HEADS, KV_HEADS)]
        return [rng.standard_normal(shape, np.float32).astype(rounding).astype(np.float32) for shape in shapes]

    seq.append(*random_qkv(tokens)[1:])
    found = []
    for seqs, count in (([seq], PREFILL_TOKENS), ([seq], 1), ([seq, fork := seq.fork(9)], 1)):
        q, k, v = ([array] * len(seqs) for array in random_qkv(count))
        for member, out in zip(seqs, engine.decode(seqs, q, k, v), strict=True):
            found.append(reference.relative_error(out, reference.attention(q[0], *member.read())[0]))
    seq.free()
    fork.free()
    return float(np.max(found)) / reference.ERROR_BOUNDS[dtype]
