"""A whole model's prefill and time per token: over the sharded cache, and with stock transformers."""

import contextlib
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..api.geometry import Geometry
from ..api.store import Store
from ..engine.engine import Engine
from ..errors import Error
from ..kernels.abi import BLOCK_BYTES, PAGE_TOKENS
from ..service.spawn import spawn
from ..transformers import Document, verify
from ..transformers.attention import cache_keyword
from ..transformers.compatibility import geometry_of
from ..transformers.forward import last_logits
from .results import OURS, Row, median_microseconds

LLAMA_8B = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
TINY = {"num_hidden_layers": 2, "hidden_size": 512, "intermediate_size": 256, "vocab_size": 1000}
STEPS, WARM_UP_TOKENS, FILL_TOKENS = 16, 4096, 1 << 16
ROOM = 4 * STEPS  # for the answers


def measure(
    lengths: list[int], methods: list[str], prefill: bool, cache_dtype: str, tiny: bool, device: str
) -> Iterator[Row]:
    bench = Bench(TINY if tiny else LLAMA_8B, lengths, device)
    ways = {
        "engine": lambda: bench.ours(Engine, OURS, prefill, cache_dtype),
        "client": lambda: bench.ours(
            lambda **flags: spawn(1, **flags), "treedecode through Client", False, cache_dtype
        ),
        "dynamic": lambda: bench.dynamic(prefill),
        "static": bench.static,
    }
    with torch.no_grad():
        yield from bench.floor(cache_dtype)
        for method in methods:
            yield from ways[method]()
            bench.release_memory()


class Bench:
    def __init__(self, shape: dict[str, int], lengths: list[int], device: str) -> None:
        self._lengths, self._device = lengths, device
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
        config = transformers.LlamaConfig(**shape, **heads, max_position_embeddings=lengths[-1] + ROOM)
        with torch.device(device):
            self._model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        self._geometry = geometry_of(self._model)
        self._tokens = np.random.default_rng(0).integers(0, config.vocab_size, lengths[-1], np.int32)

    def release_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def _random(self, *shape: int) -> Any:
        return torch.randn(*shape, self._geometry["head_dim"], dtype=torch.bfloat16, device=self._device)

    def _cache_bytes(self, dtype: str, tokens: int) -> int:
        layout = Geometry.parse(**self._geometry | {"dtype": dtype}).layout
        return self._geometry["layers"] * layout.blocks_for(tokens // PAGE_TOKENS + 1) * BLOCK_BYTES

    def _bytes_per_microsecond(self) -> float:
        data = torch.ones(1 << (26 if self._device == "cpu" else 31), device=self._device)
        return data.nbytes / median_microseconds(lambda: data.sum().item(), 5)

    def floor(self, cache_dtype: str) -> Iterator[Row]:
        """The weights that a step reads and the cache, at the speed of a plain read."""
        speed = self._bytes_per_microsecond()
        self.release_memory()
        weights = sum(p.nbytes for p in self._model.parameters()) - self._model.get_input_embeddings().weight.nbytes
        for length in self._lengths:
            time_needed = (weights + self._cache_bytes(cache_dtype, length)) / speed
            yield Row(f"token-{length}", "memory floor", time_needed, note=f"calculated from {speed / 1e3:.0f} GB/s")

    def ours(self, open_store: Callable[..., Store], method: str, prefill: bool, cache_dtype: str) -> Iterator[Row]:
        size = self._cache_bytes(cache_dtype, max(self._lengths[-1], 2 * WARM_UP_TOKENS) + 4 * ROOM)
        with open_store(device=self._device, cache_size=size) as store:
            document, prefill_seconds = Document(self._model, store, cache_dtype=cache_dtype), 0.0
            if prefill:
                document.generate(self._tokens[: 2 * WARM_UP_TOKENS], max_new_tokens=1)
                document.cache.reset()
            for length in self._lengths:
                if prefill:  # each length goes on from the one before, as one long prefill would
                    start = time.perf_counter()
                    document.generate(self._tokens[:length], max_new_tokens=1)
                    prefill_seconds += time.perf_counter() - start
                    yield Row(f"prefill-{length}", method, 1e6 * prefill_seconds)
                else:
                    self._fill(document, length - 1)
                answer = document.generate(self._tokens[:length], max_new_tokens=STEPS + 1, stop=[])
                times = [time.perf_counter() for _ in answer]
                per_token = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
                yield Row(f"token-{length}", method, 1e6 * per_token, self._error(document, length))
            document.close()

    def _fill(self, document: Document, length: int) -> None:
        cache = document.cache
        cache.match_prefix(self._tokens[None, : length + 1])
        for start in range(cache.length, length, FILL_TOKENS):
            k, v = self._random(2, min(FILL_TOKENS, length - start), self._geometry["kv_heads"])
            if not isinstance(cache.store, Engine):
                k, v = k.cpu(), v.cpu()
            for layer in range(self._geometry["layers"]):
                cache.sequences[0].append(k, v, layer)
        cache.tokens = self._tokens[None, :length]

    def _error(self, document: Document, length: int) -> float | None:
        if length > min(self._lengths[0], 1 << 15):  # float64 on the host would take minutes
            return None
        error, bound = verify.attention_error(document.cache)
        if not error < bound:
            raise Error(f"attention is {error:.1e} from float64, outside its bound")
        return error

    def _back_ends(self) -> dict[str, Any]:
        flash = {"flash": SDPBackend.FLASH_ATTENTION}
        return flash if self._device == "cpu" else flash | {"cuDNN": SDPBackend.CUDNN_ATTENTION}

    def _step(self, call: Callable[..., Any], cache: Any, length: int) -> Callable[[], None]:
        token, position = (torch.full((1, 1), value, device=self._device) for value in (1, length))

        def step() -> None:
            call(cache, input_ids=token, position_ids=position).argmax().item()
            position.add_(1)

        return step

    def _call(self, cache: Any, **inputs: Any) -> Any:
        return last_logits(self._model, cache, **inputs)

    def _filled(self, cache: Any, length: int) -> Any:
        k, v = self._random(2, 1, self._geometry["kv_heads"], length)
        for layer in range(self._geometry["layers"]):
            cache.update(k, v, layer)
        return cache

    def dynamic(self, prefill: bool) -> Iterator[Row]:
        for length in self._lengths:
            cache = self._filled(transformers.DynamicCache(), length)
            for name, back_end in self._back_ends().items():
                with sdpa_kernel(back_end):
                    step_time = median_microseconds(self._step(self._call, cache, length), STEPS // 3)
                yield Row(f"token-{length}", f"DynamicCache, {name}", step_time)
            del cache
            self.release_memory()
        name, back_end = list(self._back_ends().items())[-1]  # the faster in `bench prefill`
        for length in [min(WARM_UP_TOKENS, self._lengths[0] - 1), *self._lengths] if prefill else ():
            tokens, seconds = torch.tensor(self._tokens[None, :length], device=self._device), math.nan
            with sdpa_kernel(back_end), contextlib.suppress(torch.OutOfMemoryError):
                start = time.perf_counter()  # in one call, since chunks would need a mask and so a slower kernel
                self._call(transformers.DynamicCache(), input_ids=tokens).argmax().item()
                seconds = time.perf_counter() - start
            self.release_memory()
            if length in self._lengths:
                note = "out of memory" if math.isnan(seconds) else ""
                yield Row(f"prefill-{length}", f"DynamicCache, {name}", 1e6 * seconds, note=note)

    def static(self) -> Iterator[Row]:
        """Compiled as `generate` does it, anew for each length."""
        for length in self._lengths:
            torch.compiler.reset()
            self.release_memory()
            cache = self._filled(transformers.StaticCache(self._model.config, length + ROOM), length)
            compiled = self._model.get_compiled_call(transformers.CompileConfig(dynamic=False))
            step = self._step(lambda cache, call=compiled, **inputs: self._logits(call, cache, inputs), cache, length)
            yield Row(f"token-{length}", "StaticCache, torch.compile", median_microseconds(step, STEPS))
            del cache, step

    def _logits(self, call: Callable[..., Any], cache: Any, inputs: dict[str, Any]) -> Any:
        return call(**inputs, **{cache_keyword(self._model): cache}).logits
