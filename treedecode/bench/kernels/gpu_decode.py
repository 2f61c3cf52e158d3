"""`bench kernel` on a GPU: one rank's attention beside a plain read and other libraries."""

import importlib.util
import struct
from pathlib import Path

import cupy
import numpy as np

from ... import Engine
from ...kernels.cuda.launch import Kernel, current_gpu
from ..harness import OURS, Case, Row, backend_of, checked_error
from ..harness.arrays import gpu_reference, random_inputs
from ..harness.cuda_graphs import time_in_graph
from ..harness.internals import attend_batch

READ = struct.Struct("QqQ")


def measure(name: str, case: Case, kernel: str, with_peers: bool) -> list[Row]:
    q, k, v = random_inputs(case, "cuda")
    q = q.reshape(len(case.lengths), case.q_tokens, case.q_heads, case.dim)
    rows = _time_ours(name, case, kernel, q, k, v)
    rows.append(Row(name, "plain read", time_read(case.cache_bytes, case.copies)))
    if with_peers and importlib.util.find_spec("torch"):
        from .gpu_libraries import time_libraries

        rows += time_libraries(name, case, q, k, v)
    cupy.get_default_memory_pool().free_all_blocks()
    return rows


def _time_ours(name: str, case: Case, kernel: str, q: cupy.ndarray, k: cupy.ndarray, v: cupy.ndarray) -> list[Row]:
    size = int(1.1 * case.copies * case.cache_bytes)
    with Engine(device=f"cuda:{q.device.id}", kernel=kernel, cache_size=size) as engine:
        caches = [[case.filled(engine, k[span], v[span]) for span in case.spans] for _ in range(case.copies)]

        def attend(copy: int) -> cupy.ndarray:
            return attend_batch(caches[copy], q)

        if case.dtype != case.input_dtype:  # An 8-bit cache is checked against what it stored.
            k, v = (cupy.asarray(np.concatenate(part)) for part in zip(*(s.read() for s in caches[0]), strict=True))
        last = attend(0).get().reshape(q.shape)[:, -1]
        error = checked_error(OURS, last, gpu_reference(case, q, k, v), case.dtype)
        rows = [Row(name, OURS, time_in_graph(attend, case.copies), error)]
        if current_gpu().arch >= 90:
            backend_of(engine).attention.start_early = False
            rows.append(Row(name, f"{OURS}, no dependent launch", time_in_graph(attend, case.copies)))
        return rows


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
