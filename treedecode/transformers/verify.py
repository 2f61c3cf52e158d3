"""Checks an answer against the stock model, and the cache's attention against float64."""

from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from .. import reference
from ..api.sequence import Sequence
from ..engine.engine import Engine, rank_of
from ..engine.resources import free_host_memory
from . import attention
from .cache import ShardedCache
from .forward import last_logits
from .mamba_scan import forgets_between_chunks

STOCK_CHUNK_TOKENS, READ_TOKENS, SAMPLED_LAYERS = 128, 1 << 14, 4


def _stock_chunk_tokens(cache: ShardedCache) -> int:
    """The stock code is right in chunks only if it keeps its state, and if the first already has the final RoPE."""
    if forgets_between_chunks(cache.model):
        return cache.length
    return max(STOCK_CHUNK_TOKENS, (cache.traits.rope_switch or 0) + 1)


def stock_fits(cache: ShardedCache) -> bool:
    """With cut weights, a rank's stock cache has only its own heads, as the sequence does."""
    model, seq = cache.model, cache.sequences[0]
    q_heads, shapes = model.config.get_text_config(decoder=True).num_attention_heads, seq._geometry.shapes
    q_heads //= cache.partition.mesh.head_groups if cache.partition else 1
    head_bytes = [(shape.head_dim + shape.value_dim) * model.dtype.itemsize for shape in shapes]
    stored, repeated = np.dot(head_bytes, [shape.kv_heads for shape in shapes]).item(), q_heads * max(head_bytes)
    scores = 4 * 4 * q_heads * _stock_chunk_tokens(cache)  # Eager attention holds a few float32 copies of them.
    free = torch.cuda.mem_get_info(model.device)[0] if model.device.type == "cuda" else free_host_memory()
    return all(cache.ranks.gather(1.5 * _sharers(cache) * cache.length * (stored + repeated + scores) < free))


def _sharers(cache: ShardedCache) -> int:
    """Counts the ranks whose models draw on the same memory as this one's."""
    if not isinstance(cache.store, Engine):
        return 1
    rank = rank_of(cache.store)
    on_engines_gpu = cache.model.device.type == "cuda" and cache.store.device != "cpu"
    return rank.backend.sharers if on_engines_gpu else rank.topology.host.size


def logit_difference(cache: ShardedCache, logits: list[Any]) -> tuple[float, int]:
    """Returns the largest difference from eager attention's logits, and how often the top token differs."""
    model, stock = cache.model, cache.model.config._attn_implementation
    tokens = torch.tensor(cache.tokens, dtype=torch.long, device=model.device)
    prompt_tokens, plain = cache.length - len(logits) + 1, DynamicCache(config=model.config)
    model.set_attn_implementation("eager")
    try:
        for chunk in tokens[:, :prompt_tokens].split(_stock_chunk_tokens(cache), dim=1):
            expected = [last_logits(model, plain, input_ids=chunk)]
        for stop in range(prompt_tokens + 1, cache.length + 1):
            if cache.traits.crosses_switch(stop - 1, stop):
                plain = DynamicCache(config=model.config)
            start = 0 if cache.traits.crosses_switch(stop - 1, stop) else stop - 1
            expected.append(last_logits(model, plain, input_ids=tokens[:, start:stop]))
    finally:
        model.set_attn_implementation(stock)
    ours, theirs = torch.cat(logits).float(), torch.cat(expected).float()
    return (ours - theirs).abs().max().item(), (ours.argmax(1) != theirs.argmax(1)).sum().item()


def attention_error(cache: ShardedCache) -> tuple[float, float]:
    """Returns the largest relative error of the last token's attention in a few layers, and its bound."""
    model, seq, errors = cache.model, cache.sequences[0], []
    sampled = np.linspace(0, seq.layers - 1, SAMPLED_LAYERS).astype(int)
    rounding = getattr(torch, seq.dtype if seq.dtype in ("float32", "bfloat16") else "float16")

    def attend(layer: int, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
        rounded = q[0].to(rounding).float()
        out = seq.attend(rounded, layer, **options)
        if layer in sampled:
            expected = _in_float64(seq, layer, rounded.cpu().numpy(), **options)
            errors.append(reference.relative_error(out.cpu().numpy(), expected))
        return out[None].to(q.dtype)

    token = torch.tensor(cache.tokens[:, -1:], dtype=torch.long, device=model.device)
    trial_cache = cache.stand_in(cache.length - 1)
    attention.run_with(model, attend, lambda: last_logits(model, trial_cache, input_ids=token))
    worst = cache.ranks.gather(float(np.max(errors)))  # With cut weights, each rank has seen only its own heads.
    return float(np.max(worst)), reference.ERROR_BOUNDS[seq.dtype]


def _in_float64(
    seq: Sequence, layer: int, q: np.ndarray, window: int | None = None, sinks: Any = None, **options: Any
) -> np.ndarray:
    """Reads the layer in pieces, since all of it may not fit this host."""
    length = seq.length(layer)
    out = np.zeros((1, q.shape[1], seq._geometry.shapes[layer].value_dim))
    lse = np.full(q.shape[:2], -np.inf) if sinks is None else sinks.detach().double().cpu().numpy()[None]
    for start in range(max(length - (window or length), 0), length, READ_TOKENS):
        part, part_lse = reference.attention(q, *seq.read(layer, start, min(start + READ_TOKENS, length)), **options)
        total = np.logaddexp(lse, part_lse)
        out, lse = out * np.exp(lse - total)[..., None] + part * np.exp(part_lse - total)[..., None], total
    return out
