"""`bench kernel` on a GPU: one rank's attention beside a plain read and other libraries."""

import importlib.util
import struct
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from ... import Engine, Sequence
from ...kernels.cuda.launch import Kernel, current_gpu
from ..harness import OURS, Case, Row, checked_error
from ..harness.arrays import gpu_reference, random_inputs
from ..harness.cases import FORK_CASES
from ..harness.cuda_graphs import time_in_graph, time_queued
from ..harness.internals import attend_batch

READ = struct.Struct("QqQ")
OWN_TOKENS = 256


def measure(name: str, case: Case, kernel: str, with_peers: bool) -> list[Row]:
    q, k, v = random_inputs(case, "cuda")
    q = q.reshape(len(case.lengths), case.q_tokens, case.q_heads, case.dim)
    with Engine(
        device=f"cuda:{q.device.id}", kernel=kernel, cache_size=int(1.5 * case.copies * case.cache_bytes)
    ) as engine:
        caches = [[case.filled(engine, k[span], v[span]) for span in case.spans] for _ in range(case.copies)]
        rows = (_time_forks if name in FORK_CASES else _time_ours)(name, case, caches, q, k, v)
    rows.append(Row(name, "plain read", time_read(case.cache_bytes, case.copies)))
    if with_peers and importlib.util.find_spec("torch"):
        from .gpu_libraries import time_libraries

        rows += time_libraries(name, case, q, k, v)
    cupy.get_default_memory_pool().free_all_blocks()
    return rows


def _time_ours(name: str, case: Case, caches: list[list[Sequence]], q: Any, k: Any, v: Any) -> list[Row]:
    if case.dtype != case.input_dtype:  # An 8-bit cache is checked against what it stored.
        k, v = (cupy.asarray(np.concatenate(part)) for part in zip(*(s.read() for s in caches[0]), strict=True))
    return _time_batches(name, case, caches, q, gpu_reference(case, q, k, v))


def _time_forks(name: str, case: Case, caches: list[list[Sequence]], q: Any, k: Any, v: Any) -> list[Row]:
    """Each query token has a fork, with up to OWN_TOKENS tokens of its own. The peers attend to the prefix alone."""
    counts, rng = np.linspace(OWN_TOKENS, 1, case.q_tokens, dtype=int).tolist(), cupy.random.default_rng(1)
    batches, q, expected = [[prefix.fork() for _ in counts] for (prefix,) in caches], q.swapaxes(0, 1), []
    for index, count in enumerate(counts):
        own = [case.random(rng, count, case.kv_heads) for _ in "kv"]
        for batch in batches:
            batch[index].append(*own)
        whole = [
            cupy.concatenate([a.view(np.uint16), b.view(np.uint16)]).view(a.dtype)
            for a, b in zip((k, v), own, strict=True)
        ]
        expected.append(gpu_reference(case._replace(lengths=(len(k) + count,), q_tokens=1), q[index, None], *whole))
    return _time_batches(name, case, batches, q, np.concatenate(expected))


def _time_batches(name: str, case: Case, batches: list[list[Sequence]], q: Any, expected: np.ndarray) -> list[Row]:
    def attend(copy: int) -> Any:
        return attend_batch(batches[copy], q)

    error = checked_error(OURS, attend(0).get().reshape(expected.shape), expected, case.dtype)
    # This comes first, since a call on a captured sequence waits for the GPU.
    eager = Row(name, f"{OURS}, eager", time_queued(attend, case.copies))
    return [Row(name, OURS, time_in_graph(attend, case.copies), error), eager]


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
