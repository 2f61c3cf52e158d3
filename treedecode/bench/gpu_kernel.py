"""`bench kernel` on a GPU: one rank's attention beside a plain read and the peers."""

import importlib.util
import itertools
import struct
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from ..api.driver import Work
from ..api.options import DEFAULTS
from ..api.sequence import Sequence
from ..api.tensors import as_tensor
from ..engine.engine import Engine
from ..kernels.abi import NUMPY_DTYPES
from ..kernels.cuda.launch import Kernel, current_gpu
from .cases import Case, checked_error
from .graphs import time_in_graph
from .internals import backend_of
from .results import OURS, Row

READ = struct.Struct("QqQ")


def measure(name: str, case: Case, kernel: str, with_peers: bool) -> list[Row]:
    rng = cupy.random.default_rng(0)
    q = random_on_gpu(rng, case, len(case.lengths), case.q_tokens, case.q_heads)
    k, v = (random_on_gpu(rng, case, sum(case.lengths), case.kv_heads) for _ in "kv")
    rows = _time_ours(name, case, kernel, q, k, v)
    rows.append(Row(name, "plain read", time_read(case.cache_bytes, case.copies)))
    if with_peers and importlib.util.find_spec("torch"):
        from .gpu_peers import time_peers

        rows += time_peers(name, case, q, k, v)
    cupy.get_default_memory_pool().free_all_blocks()
    return rows


def random_on_gpu(rng: Any, case: Case, *shape: int) -> cupy.ndarray:
    values = rng.standard_normal((*shape, case.dim), np.float32)
    if case.input_dtype == "bfloat16":  # the upper halves, since not every CuPy can cast to it
        return values.view(np.uint16)[..., 1::2].copy().view(NUMPY_DTYPES["bfloat16"])
    return values.astype(case.input_dtype)


def _widened(array: cupy.ndarray) -> cupy.ndarray:
    if array.dtype == NUMPY_DTYPES["bfloat16"]:
        array = (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float64)


def spans(case: Case) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise(itertools.accumulate(case.lengths, initial=0))]


def expected_output(case: Case, q: cupy.ndarray, k: cupy.ndarray, v: cupy.ndarray) -> np.ndarray:
    """Float64 attention of each sequence's last query, on the GPU because the host would take minutes."""
    queries = _widened(q)[:, -1].reshape(len(q), case.kv_heads, -1, case.dim) * case.dim**-0.5
    out = cupy.empty_like(queries)
    for (index, span), head in itertools.product(enumerate(spans(case)), range(case.kv_heads)):
        scores = queries[index, head] @ _widened(k[span, head]).T
        weights = cupy.exp(scores - scores.max(axis=1, keepdims=True))
        out[index, head] = weights @ _widened(v[span, head]) / weights.sum(axis=1, keepdims=True)
    return out.reshape(len(q), case.q_heads, case.dim).get()


def _time_ours(name: str, case: Case, kernel: str, q: cupy.ndarray, k: cupy.ndarray, v: cupy.ndarray) -> list[Row]:
    size = int(1.1 * case.copies * case.cache_bytes)
    with Engine(device=f"cuda:{q.device.id}", kernel=kernel, cache_size=size) as engine:
        caches = [[engine.create(**case.geometry) for _ in case.lengths] for _ in range(case.copies)]
        for seqs in caches:
            for seq, span in zip(seqs, spans(case), strict=True):
                seq.append(k[span], v[span])

        def attend(copy: int) -> cupy.ndarray:
            return _attend_batch(caches[copy], q)

        if case.dtype != case.input_dtype:  # an 8-bit cache is judged on what it stored
            k, v = (cupy.asarray(np.concatenate(part)) for part in zip(*(s.read() for s in caches[0]), strict=True))
        last = attend(0).get().reshape(q.shape)[:, -1]
        error = checked_error(OURS, last, expected_output(case, q, k, v), case.dtype)
        rows = [Row(name, OURS, time_in_graph(attend, case.copies), error)]
        if current_gpu().arch >= 90:
            backend_of(engine).attention.start_early = False
            rows.append(Row(name, f"{OURS}, no dependent launch", time_in_graph(attend, case.copies)))
        return rows


def _attend_batch(seqs: list[Sequence], q: cupy.ndarray) -> cupy.ndarray:
    """A store's `decode` without the append, which the peers' times do not include either."""
    works = [Work(seq._number, 0, queries) for seq, queries in zip(seqs, as_tensor("q", q).unstack(), strict=True)]
    return seqs[0]._driver.step(works, DEFAULTS)[0]


def time_read(cache_bytes: int, copies: int) -> float:
    gpu, words = current_gpu(), cache_bytes // 4
    kernel = Kernel(gpu, Path(__file__).with_name("read.cu"), "read_only", {}, READ.size)
    buffers = [cupy.random.default_rng(copy).random(words, np.float32) for copy in range(copies)]
    sink = cupy.zeros(1, np.uint32)

    def time_with(blocks: int) -> float:
        def read(copy: int) -> None:
            READ.pack_into(kernel.parameters, 0, buffers[copy].data.ptr, words // 4, sink.data.ptr)
            kernel.launch(cupy.cuda.get_current_stream().ptr, (blocks, 1, 1), 512)

        return time_in_graph(read, copies)

    return min(time_with(per_sm * gpu.multiprocessors) for per_sm in (2, 4, 8, 16))
