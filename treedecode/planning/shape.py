"""The sizes of a model that decide its memory and its speed."""

import importlib.util
from typing import Any, NamedTuple

from ..errors import InvalidRequest, Unavailable


class Shape(NamedTuple):
    q_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    windows: tuple[int | None, ...]  # Each layer's sliding window, or None for full attention.
    parameters: int
    used_parameters: int  # Those that one token reads, which leaves out idle experts and input embeddings.
    position_limit: int | None


BUILT_IN = {"llama-3.1-8b": Shape(32, 8, 128, 128, (None,) * 32, 8_030_261_248, 7_504_924_672, 131_072)}


def load(source: str) -> Shape:
    """Reads the model's configuration, and none of its weights."""
    if source in BUILT_IN:
        return BUILT_IN[source]
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise Unavailable(f"a model other than {', '.join(BUILT_IN)} needs: pip install 'treedecode[transformers]'")
    from ..transformers.loading import load_config

    try:
        return of_config(load_config(source))
    except (AttributeError, ValueError) as error:
        raise InvalidRequest(f"cannot plan for {source!r}: {error}") from error


def of_config(config: Any) -> Shape:
    import torch
    import transformers

    from ..transformers.position_limit import position_limit

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    text = config.get_text_config(decoder=True)

    def setting(*names: str) -> Any:
        return next(filter(None, (getattr(text, name, None) for name in names)), None)

    heads, window = text.num_attention_heads, setting("sliding_window")
    head_dim = setting("qk_head_dim", "head_dim") or text.hidden_size // heads
    kinds = setting("layer_types") or ["sliding_attention"] * text.num_hidden_layers
    sizes = {name: weights.numel() for name, weights in model.named_parameters()}
    experts = setting("n_routed_experts", "num_local_experts", "num_experts") or 1
    unused = sum(size for name, size in sizes.items() if ".experts." in name) * (
        1 - (setting("num_experts_per_tok") or 1) / experts
    )
    embeddings = model.get_input_embeddings().weight
    unused += 0 if embeddings is model.get_output_embeddings().weight else embeddings.numel()
    return Shape(
        heads,
        setting("num_key_value_heads") or heads,
        head_dim,
        setting("v_head_dim") or head_dim,
        tuple(window if kind == "sliding_attention" else None for kind in kinds),
        sum(sizes.values()),
        sum(sizes.values()) - round(unused),
        position_limit(config),
    )
