"""`bench prefill`: causal attention of many queries on one rank, beside PyTorch's kernels on the same device."""

import contextlib
import gc
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ... import Engine, Sequence, bigbird_blocks, reference
from ...kernels.abi import WIDE_DIM
from ...sizes import format_size
from ..harness import OURS, Case, Row, backend_of, checked_error, loop_microseconds
from ..harness.arrays import array_module, random_inputs, to_host, to_torch
from ..harness.cases import PREFILL_CASES

HOST_BOUND_MICROSECONDS = 200  # A shorter call may take the host longer than the GPU.
CPU_BACKENDS = {"PyTorch": "FLASH_ATTENTION"}
GPU_BACKENDS = {"cuDNN": "CUDNN_ATTENTION", "FlashAttention-2": "FLASH_ATTENTION"}


def measure(names: list[str], device: str, kernel: str, with_peers: bool) -> Iterator[Row]:
    with_peers = with_peers and importlib.util.find_spec("torch") is not None
    with_peers = with_peers and (device == "cpu" or importlib.import_module("torch").cuda.is_available())
    for name in names:
        yield from _measure(name, PREFILL_CASES[name], device, kernel, with_peers)
    if with_peers:
        yield _matrix_product(device)


def _timed(case: str, method: str, call: Callable[[], Any], device: str, work: dict[str, Any]) -> Row:
    microseconds, note = loop_microseconds(call, device), ""
    if device != "cpu" and microseconds < HOST_BOUND_MICROSECONDS:
        from ..harness.cuda_graphs import time_queued

        microseconds, note = time_queued(lambda _: call(), 1), f"; {microseconds:.0f} us with the host's part"
    return Row(case, method, microseconds, note=f"{work['flops'] / microseconds / 1e6:.3g} TFLOP/s{note}", **work)


def _matrix_product(device: str) -> Row:
    """Times PyTorch's matrix product, which shows the device's practical peak."""
    import torch

    size, dtype = (2048, torch.float32) if device == "cpu" else (8192, torch.bfloat16)
    square = torch.randn(size, size, dtype=dtype, device=device)
    work = {"read_bytes": 3 * square.nbytes, "flops": 2 * size**3}
    return _timed(f"square of {size}", "matrix product", lambda: square @ square, device, work)


def _measure(name: str, case: Case, device: str, kernel: str, with_peers: bool) -> list[Row]:
    if device == "cpu" and case.dtype == "bfloat16":
        case = case._replace(dtype="float32")  # It is PyTorch's fast type on most processors.
    (q, k, v), length = random_inputs(case, device), case.lengths[0]

    def row(method: str, call: Callable[[], Any], error: float, note: str = "") -> Row:
        timed = _timed(name, method, call, device, case.minimum_work)
        return timed._replace(error=error, note=timed.note + note)

    gc.collect()  # The last case's memory must not be freed in the middle of this one.
    cache_bytes, cached = int(1.25 * case.cache_bytes), length - case.q_tokens
    cuda: Any = None if device == "cpu" else array_module(device).cuda
    free = cuda and cuda.runtime.memGetInfo()[0]
    with Engine(device=device, kernel=kernel, cache_size=cache_bytes) as engine:
        seq = case.filled(engine, k[:cached], v[:cached])
        # A new pool has no spare blocks and gives none back, so the fall in free memory is the peak of its use.
        with cuda.using_allocator(cuda.MemoryPool().malloc) if cuda else contextlib.nullcontext():
            out = seq.decode(q, k[cached:], None if case.is_latent else v[cached:])
            workspace = cuda and free - cuda.runtime.memGetInfo()[0] - cache_bytes - out.nbytes
        taken = "" if workspace is None else f"; workspace {format_size(workspace)}"
        check = SpotCheck(case, seq, q, k, v)
        rows = [row(OURS, lambda: seq.attend(q), check.error(OURS, out), taken)]
        if name == "32k":
            size, visible = bigbird_blocks(length)
            blocks = size, array_module(device).asarray(visible)
            error = check.error("BigBird", seq.attend(q, blocks=blocks), size, visible)
            microseconds = loop_microseconds(lambda: seq.attend(q, blocks=blocks), device)
            rows.append(Row(name, f"{OURS}, BigBird", microseconds, error))
        threads = backend_of(engine).threads
    if with_peers and case.dtype == case.input_dtype and case.dim <= WIDE_DIM:
        for method, backend in (CPU_BACKENDS if device == "cpu" else GPU_BACKENDS).items():
            if case.value_dim != case.dim and backend == "FLASH_ATTENTION":  # It needs one dim for keys and values.
                continue
            forms = _pytorch_forms(backend, threads, q, k, v)
            timed = [row(method, call, check.last_error(method, call()[0, :, -1].float().cpu())) for call in forms]
            rows += sorted(timed, key=lambda found: found.microseconds)[:1]
    return rows


class SpotCheck:
    """Checks a few queries of the last KV head against float64."""

    def __init__(self, case: Case, seq: Sequence, q: Any, k: Any, v: Any) -> None:
        self._case, self._q, self._heads = case, q, slice(-case.q_heads // case.kv_heads, None)
        lossy = case.dtype != case.input_dtype
        self._k, self._v = (x[:, -1:] for x in seq.read()) if lossy else (to_host(x[:, -1:]) for x in (k, v))

    def _expected(self, token: int, **options: Any) -> np.ndarray:
        q, stop = to_host(self._q[token : token + 1, self._heads]), len(self._k) - len(self._q) + token + 1
        return reference.attention(q, self._k[:stop], self._v[:stop], **options)[0][0]

    def error(self, method: str, out: Any, size: int = 0, visible: Any = None) -> float:
        errors = []
        for token in (0, len(out) // 3, len(out) - 1):
            blocks = (size, visible[token // size, None, : token // size + 1]) if size else None
            found, expected = to_host(out[token, self._heads]), self._expected(token, blocks=blocks)
            errors.append(checked_error(method, found, expected, self._case.dtype))
        return max(errors)

    def last_error(self, method: str, last: Any) -> float:
        return checked_error(method, last[self._heads], self._expected(len(self._q) - 1), self._case.dtype)


def _pytorch_forms(backend: str, threads: int, *arrays: Any) -> list[Callable[[], Any]]:
    """Returns a token-major and a head-major call.

    After cached tokens they get no mask. PyTorch's causal one would start at the wrong key, and an explicit one costs
    more than the few products that it saves.
    """
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    torch.set_num_threads(threads)

    def form(layout: Any) -> Callable[[], Any]:
        q, k, v = (to_torch(x).transpose(0, 1)[None].clone(memory_format=layout) for x in arrays)
        square = q.shape[2] == k.shape[2]
        attend = torch.nn.functional.scaled_dot_product_attention

        def call() -> Any:
            with sdpa_kernel(getattr(SDPBackend, backend)):
                return attend(q, k, v, is_causal=square, enable_gqa=True)

        return call

    return [form(torch.preserve_format), form(torch.contiguous_format)]
