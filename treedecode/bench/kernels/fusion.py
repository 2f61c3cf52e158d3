"""`bench fusion`: prefill and attention weights, fused and unfused, in time and in memory."""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ... import Engine, reference
from ...engine.resources import free_host_memory
from ..harness import OURS, Case, Row, checked_error, loop_microseconds
from ..harness.processes import watch_peak_memory
from . import unfused

UNFUSED, SHORTEST, FEW_QUERIES = "unfused", 256, 16
SLACK = {UNFUSED: unfused.SLACK}
Step = Callable[[], Any]  # It returns the last query's result, [q_heads, dim].


class TorchDevice:
    """A CPU computes in float32, which is PyTorch's fast type there, and on shorter sequences."""

    def __init__(self, name: str) -> None:
        self.name, self._is_gpu = name, name != "cpu"
        self.dtype, self.batch_tokens, self.weight_tokens, self.weight_keys = (
            ("bfloat16", 2048, 2048, 1 << 15) if self._is_gpu else ("float32", 512, 1024, 1 << 13)
        )

    def random(self, *shape: int) -> Any:
        return torch.randn(*shape, dtype=getattr(torch, self.dtype), device=self.name)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.name)[0] if self._is_gpu else free_host_memory()

    def watch_peak_memory(self) -> Callable[[], int]:
        """On a GPU the allocators give nothing back, so the fall in free memory is the peak."""
        if not self._is_gpu:
            return watch_peak_memory()
        gc.collect()
        torch.cuda.empty_cache()
        before = self.free_bytes()
        return lambda: before - self.free_bytes()


def measure(device: TorchDevice, memory: int, seconds: float) -> Iterator[Row]:
    """Doubles the length, and then the batch, until a method takes more than `memory`, or a call over `seconds`."""
    torch.manual_seed(0)
    for method in (OURS, UNFUSED):  # Libraries allocate their own memory on first use.
        _prefill(device, method, (SHORTEST,))
    for name, method in itertools.product(("tokens", "batch"), (OURS, UNFUSED)):
        for doubling in itertools.count():
            size = (SHORTEST if name == "tokens" else 1) << doubling
            time, error, peak = _prefill(device, method, (size,) if name == "tokens" else (device.batch_tokens,) * size)
            note = "does not fit" if peak > memory else "more would fit, but take too long" * (time > 1e6 * seconds)
            yield Row(name, method, time, error, note, size, peak_bytes=peak)
            if note:
                break
    yield from _weights(device, "weights of a prefill", device.weight_tokens, device.weight_tokens)
    yield from _weights(device, f"weights of {FEW_QUERIES} queries", FEW_QUERIES, device.weight_keys)


def _prefill(device: TorchDevice, method: str, lengths: tuple[int, ...]) -> tuple[float, float, int]:
    """Returns the microseconds, the error, and the peak bytes, which include inputs, outputs and cache."""
    peak, case = device.watch_peak_memory(), Case(lengths, dtype=device.dtype)
    with (_fused if method == OURS else _unfused)(device, case) as (step, last_head):
        last = step()[-case.q_heads // case.kv_heads :].float().cpu()
        peak_bytes, time = peak(), loop_microseconds(step, device.name)
    expected = reference.attention(*(array.float().cpu().numpy() for array in last_head))[0][0]
    return time, checked_error(method, last, expected, case.dtype, SLACK.get(method, 1)), peak_bytes


@contextlib.contextmanager
def _fused(device: TorchDevice, case: Case) -> Iterator[tuple[Step, tuple[Any, ...]]]:
    """Yields a step that also stores the keys and values, and the q, k and v of the last query and KV head."""
    all_heads = case.q_heads, case.kv_heads, case.kv_heads
    q, k, v = ([device.random(length, heads, case.dim) for length in case.lengths] for heads in all_heads)
    with Engine(device=device.name, cache_size=case.cache_bytes) as engine:
        seqs = [engine.create(**case.geometry) for _ in case.lengths]

        def step() -> Any:
            for seq in seqs:
                seq.truncate(0)
            return engine.decode(seqs, q, k, v)[-1][-1]

        yield step, (q[-1][-1:, -case.q_heads // case.kv_heads :], k[-1][:, -1:], v[-1][:, -1:])


@contextlib.contextmanager
def _unfused(device: TorchDevice, case: Case) -> Iterator[tuple[Step, tuple[Any, ...]]]:
    heads, tokens = (len(case.lengths), case.kv_heads), case.lengths[0]
    q = device.random(*heads, case.q_heads // case.kv_heads, tokens, case.dim)
    (k, v), hidden = device.random(2, *heads, tokens, case.dim), unfused.causal_mask(tokens, device.name)
    yield (
        lambda: unfused.attention(q, k, v, hidden)[-1, :, :, -1].flatten(0, 1),
        (q[None, -1, -1, :, -1], k[-1, -1, :, None], v[-1, -1, :, None]),
    )


def _weights(device: TorchDevice, name: str, queries: int, keys: int) -> Iterator[Row]:
    """A prefill is causal. Few queries see all keys, which spares the unfused method its mask."""
    case, causal = Case((keys,), dtype=device.dtype), queries == keys
    q, k = device.random(queries, case.q_heads, case.dim), device.random(keys, case.kv_heads, case.dim)
    head_major = q.transpose(0, 1).unflatten(0, (case.kv_heads, -1)).contiguous(), k.transpose(0, 1).contiguous()
    on_host = [array.float().cpu() for array in head_major]
    hidden, hidden_on_host = (unfused.causal_mask(keys, at) if causal else None for at in (device.name, "cpu"))
    expected = unfused.weights(*(array.double() for array in on_host), hidden=hidden_on_host).flatten(0, 1).numpy()
    with Engine(device=device.name, cache_size=case.cache_bytes) as engine:
        seq = case.filled(engine, k, k)
        methods = {
            OURS: lambda: seq.weights(q, causal=causal).transpose(0, 1),
            UNFUSED: lambda: unfused.weights(*head_major, hidden=hidden).flatten(0, 1),
        }
        if device.name != "cpu":
            methods[f"{UNFUSED}, on the CPU"] = lambda: unfused.weights(*on_host, hidden=hidden_on_host).flatten(0, 1)
        for method, step in methods.items():
            error = checked_error(method, step().float().cpu(), expected, case.dtype, SLACK.get(method, 1))
            yield Row(name, method, loop_microseconds(step, device.name), error, size=keys)
