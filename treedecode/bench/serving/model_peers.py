"""What `bench model` compares with: stock transformers, and a lean step as serving engines build it."""

import contextlib
import functools
import gc
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from ...transformers.attention import cache_keyword
from ...transformers.forward import last_logits
from ..harness import Row, median_microseconds

STEPS, WARM_UP_TOKENS = 16, 4096
ANSWER_TOKENS = 4 * STEPS


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _add_and_norm(hidden: Any, update: Any, gain: Any) -> tuple[Any, Any]:
    hidden = hidden + update
    return hidden, rms_norm(hidden, gain.shape, gain)


def _rotate(heads: Any, rotation: Any) -> Any:
    (low, high), (cos, sin) = heads.chunk(2, dim=-1), rotation
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _gate(both: Any) -> Any:
    gate, value = both.chunk(2, dim=-1)
    return silu(gate) * value


class Peers:
    def __init__(self, model: Any, tokens: np.ndarray, lengths: list[int]) -> None:
        self._model, self._tokens, self._lengths, self._device = model, tokens, lengths, str(model.device)

    def _random(self, *shape: int) -> Any:
        return torch.randn(*shape, dtype=torch.bfloat16, device=self._device)

    def lean(self, batch: int = 1) -> Iterator[Row]:
        """It has joined projections, compiled glue and cuDNN's attention in one graph. It stores no new token."""
        add_and_norm, rotate, gate = (torch.compile(call, dynamic=False) for call in (_add_and_norm, _rotate, _gate))
        model, dim, layers = self._model, self._model.config.head_dim, []
        for layer in model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            qkv = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
            gate_up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
            layers.append((qkv, attention.o_proj.weight, gate_up, mlp.down_proj.weight))
        q_heads, kv_heads = len(attention.q_proj.weight) // dim, len(attention.k_proj.weight) // dim
        gain, rotation = model.model.norm.weight, self._random(2, dim // 2)
        embedded = self._random(batch, len(gain))

        def step(caches: list[Any]) -> Any:
            hidden = update = embedded
            for (qkv, out, gate_up, down), (k, v) in zip(layers, caches, strict=True):
                hidden, normed = add_and_norm(hidden, update, gain)
                rotated = rotate(linear(normed, qkv).view(batch, -1, 1, dim)[:, : q_heads + kv_heads], rotation)
                attended = scaled_dot_product_attention(rotated[:, :q_heads], k, v, enable_gqa=True)
                hidden, normed = add_and_norm(hidden, linear(attended.reshape(batch, -1), out), gain)
                update = linear(gate(linear(normed, gate_up)), down)
            return linear(add_and_norm(hidden, update, gain)[1], model.lm_head.weight).argmax(dim=1)

        for length in self._lengths:
            caches, graph = [self._random(2, batch, kv_heads, length, dim) for _ in layers], torch.cuda.CUDAGraph()
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                step(caches)
                with torch.cuda.graph(graph):
                    token = step(caches)

            def replay(graph: Any = graph, token: Any = token) -> None:
                graph.replay()
                token.tolist()

            yield Row(f"token-{length}", "lean step", median_microseconds(replay, STEPS))
            del caches, graph, replay
            release_memory()

    def _step(self, call: Callable[..., Any], cache: Any, length: int) -> Callable[[], None]:
        token, position = (torch.full((1, 1), value, device=self._device) for value in (1, length))

        def step() -> None:
            call(cache, input_ids=token, position_ids=position).argmax().item()
            position.add_(1)

        return step

    def _filled(self, cache: Any, length: int) -> Any:
        k, v = self._random(2, 1, self._model.config.num_key_value_heads, length, self._model.config.head_dim)
        for layer in range(self._model.config.num_hidden_layers):
            cache.update(k, v, layer)
        return cache

    def dynamic(self, prefill: bool) -> Iterator[Row]:
        backends, call = {"flash": SDPBackend.FLASH_ATTENTION}, functools.partial(last_logits, self._model)
        if self._device != "cpu":
            backends["cuDNN"] = SDPBackend.CUDNN_ATTENTION
        for length in self._lengths:
            cache = self._filled(transformers.DynamicCache(), length)
            for name, backend in backends.items():
                with sdpa_kernel(backend):
                    step_time = median_microseconds(self._step(call, cache, length), STEPS // 3)
                yield Row(f"token-{length}", f"DynamicCache, {name}", step_time)
            del cache
            release_memory()
        name, backend = list(backends.items())[-1]  # It is the faster one in `bench prefill`.
        for length in [min(WARM_UP_TOKENS, self._lengths[0] - 1), *self._lengths] if prefill else ():
            tokens, seconds = torch.tensor(self._tokens[None, :length], device=self._device), math.nan
            with sdpa_kernel(backend), contextlib.suppress(torch.OutOfMemoryError):
                start = time.perf_counter()  # It is one call, since chunks would need a mask and so a slower kernel.
                call(transformers.DynamicCache(), input_ids=tokens).argmax().item()
                seconds = time.perf_counter() - start
            release_memory()
            if length in self._lengths:
                note = "out of memory" if math.isnan(seconds) else ""
                yield Row(f"prefill-{length}", f"DynamicCache, {name}", 1e6 * seconds, note=note)

    def static(self) -> Iterator[Row]:
        """Compiles the model as `generate` does, anew for each length."""
        for length in self._lengths:
            torch.compiler.reset()
            release_memory()
            cache = self._filled(transformers.StaticCache(self._model.config, length + ANSWER_TOKENS), length)
            compiled = self._model.get_compiled_call(transformers.CompileConfig(dynamic=False))
            step = self._step(functools.partial(self._logits, compiled), cache, length)
            yield Row(f"token-{length}", "StaticCache, torch.compile", median_microseconds(step, STEPS))
            del cache, step

    def _logits(self, call: Callable[..., Any], cache: Any, **inputs: Any) -> Any:
        return call(**inputs, **{cache_keyword(self._model): cache}).logits
