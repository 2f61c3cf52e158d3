"""`bench prefill`: causal attention of many queries on one rank, beside PyTorch's kernels on the same device."""

import contextlib
import gc
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import reference
from ..api.sequence import Sequence
from ..api.tensors import from_host
from ..engine.engine import Engine
from ..patterns import bigbird_blocks
from ..sizes import format_size
from .cases import PREFILL_CASES, Case, checked_error
from .internals import backend_of
from .results import OURS, Row, back_to_back_microseconds


class Cpu:
    """Its cases run in float32, which is PyTorch's fast type on most processors."""

    product_size = 2048
    name, peers = "cpu", {"PyTorch": "FLASH_ATTENTION"}

    def adapt(self, case: Case) -> Case:
        return case._replace(dtype="float32") if case.dtype == "bfloat16" else case

    def random(self, case: Case, seed: int, *shape: int) -> Any:
        return case.random(np.random.default_rng(seed), *shape)

    def put(self, array: np.ndarray) -> Any:
        return array

    def get(self, array: Any) -> np.ndarray:
        return array

    def wait(self) -> None:
        return

    def free_bytes(self) -> int | None:
        return None

    def fresh_allocator(self) -> Any:
        return contextlib.nullcontext()

    def to_torch(self, torch: Any, array: Any) -> Any:
        return from_host(torch.empty(0, dtype=getattr(torch, array.dtype.name)), array)


class Gpu(Cpu):
    """The current one."""

    product_size, peers = 8192, {"cuDNN": "CUDNN_ATTENTION", "FlashAttention-2": "FLASH_ATTENTION"}

    def __init__(self) -> None:
        self._cupy = importlib.import_module("cupy")
        self.name = f"cuda:{self._cupy.cuda.Device().id}"

    def adapt(self, case: Case) -> Case:
        return case

    def random(self, case: Case, seed: int, *shape: int) -> Any:
        from .gpu_kernel import random_on_gpu

        return random_on_gpu(self._cupy.random.default_rng(seed), case, *shape)

    def put(self, array: np.ndarray) -> Any:
        return self._cupy.asarray(array)

    def get(self, array: Any) -> np.ndarray:
        return array.view(np.uint16).get().view(array.dtype)

    def wait(self) -> None:
        self._cupy.cuda.runtime.deviceSynchronize()

    def free_bytes(self) -> int | None:
        return self._cupy.cuda.runtime.memGetInfo()[0]

    def fresh_allocator(self) -> Any:
        """It has no spare blocks and gives none back, so the fall in free memory is the peak of what was taken."""
        return self._cupy.cuda.using_allocator(self._cupy.cuda.MemoryPool().malloc)

    def to_torch(self, torch: Any, array: Any) -> Any:
        return torch.from_dlpack(array.view(np.int16)).view(getattr(torch, array.dtype.name))


def measure(names: list[str], device_name: str, kernel: str, with_peers: bool) -> Iterator[Row]:
    device = Cpu() if device_name == "cpu" else Gpu()
    with_peers = with_peers and importlib.util.find_spec("torch") is not None
    if with_peers and device_name != "cpu":
        with_peers = importlib.import_module("torch").cuda.is_available()
    for name in names:
        yield from _measure(name, PREFILL_CASES[name], device, kernel, with_peers)
    if with_peers:
        yield _matrix_product(device)


def _timed(case: str, method: str, call: Callable[[], Any], device: Cpu, needs: dict[str, Any]) -> Row:
    microseconds = back_to_back_microseconds(call, device.wait)
    return Row(case, method, microseconds, note=f"{needs['flops'] / microseconds / 1e6:.3g} TFLOP/s", **needs)


def _matrix_product(device: Cpu) -> Row:
    """PyTorch's, as the device's practical peak."""
    size = device.product_size
    square = device.to_torch(importlib.import_module("torch"), device.random(device.adapt(Case((), dim=size)), 0, size))
    needs = {"read_bytes": 3 * square.nbytes, "flops": 2 * size**3}
    return _timed(f"square of {size}", "matrix product", lambda: square @ square, device, needs)


def _measure(name: str, case: Case, device: Cpu, kernel: str, with_peers: bool) -> list[Row]:
    case, length = device.adapt(case), case.lengths[0]
    q = device.random(case, 0, case.q_tokens, case.q_heads)
    k, v = (device.random(case, seed, length, case.kv_heads) for seed in (1, 2))

    def row(method: str, call: Callable[[], Any], error: float, note: str = "") -> Row:
        timed = _timed(name, method, call, device, case.needs)
        return timed._replace(error=error, note=timed.note + note)

    gc.collect()  # of the last case's memory, which must not come free in the middle of this one
    free, cache_bytes, cached = device.free_bytes(), int(1.1 * case.cache_bytes), length - case.q_tokens
    with Engine(device=device.name, kernel=kernel, cache_size=cache_bytes) as engine:
        seq = engine.create(**case.geometry)
        seq.append(k[:cached], v[:cached])
        with device.fresh_allocator():
            out = seq.decode(q, k[cached:], v[cached:])
            workspace = free and free - (device.free_bytes() or 0) - cache_bytes - out.nbytes
        taken = "" if workspace is None else f"; workspace {format_size(workspace)}"
        sample = Sample(case, device, seq, q, k, v)
        rows = [row(OURS, lambda: seq.attend(q), sample.error(OURS, out), taken)]
        if name == "32k":
            size, visible = bigbird_blocks(length)
            blocks = size, device.put(visible)
            error = sample.error("BigBird", seq.attend(q, blocks=blocks), size, visible)
            microseconds = back_to_back_microseconds(lambda: seq.attend(q, blocks=blocks), device.wait)
            rows.append(Row(name, f"{OURS}, BigBird", microseconds, error))
        threads = getattr(backend_of(engine), "threads", 1)
    if with_peers and case.dtype == case.input_dtype:
        for method, backend in device.peers.items():
            forms = _pytorch_forms(device, backend, threads, q, k, v)
            timed = [row(method, call, sample.last_error(method, call()[0, :, -1].float().cpu())) for call in forms]
            rows += sorted(timed, key=lambda found: found.microseconds)[:1]
    return rows


class Sample:
    """Checks a few queries of the last KV head against float64."""

    def __init__(self, case: Case, device: Cpu, seq: Sequence, q: Any, k: Any, v: Any) -> None:
        self._case, self._device, self._q, self._heads = case, device, q, slice(-case.q_heads // case.kv_heads, None)
        lossy = case.dtype != case.input_dtype
        self._k, self._v = (x[:, -1:] for x in seq.read()) if lossy else (device.get(x[:, -1:]) for x in (k, v))

    def _expected(self, token: int, **options: Any) -> np.ndarray:
        q, stop = self._device.get(self._q[token : token + 1, self._heads]), len(self._k) - len(self._q) + token + 1
        return reference.attention(q, self._k[:stop], self._v[:stop], **options)[0][0]

    def error(self, method: str, out: Any, size: int = 0, visible: Any = None) -> float:
        errors = []
        for token in (0, len(out) // 3, len(out) - 1):
            blocks = (size, visible[token // size, None, : token // size + 1]) if size else None
            found, expected = self._device.get(out[token, self._heads]), self._expected(token, blocks=blocks)
            errors.append(checked_error(method, found, expected, self._case.dtype))
        return max(errors)

    def last_error(self, method: str, last: Any) -> float:
        return checked_error(method, last[self._heads], self._expected(len(self._q) - 1), self._case.dtype)


def _pytorch_forms(device: Cpu, backend: str, threads: int, *arrays: Any) -> list[Callable[[], Any]]:
    """Token-major and head-major. After cached tokens they get no mask: their causal one would start at the wrong key,
    and an explicit one would slow them by more than the few further products do."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    torch.set_num_threads(threads)

    def form(layout: Any) -> Callable[[], Any]:
        q, k, v = (device.to_torch(torch, x).transpose(0, 1)[None].clone(memory_format=layout) for x in arrays)
        square = q.shape[2] == k.shape[2]
        attend = torch.nn.functional.scaled_dot_product_attention

        def call() -> Any:
            with sdpa_kernel(getattr(SDPBackend, backend)):
                return attend(q, k, v, is_causal=square, enable_gqa=True)

        return call

    return [form(torch.preserve_format), form(torch.contiguous_format)]
