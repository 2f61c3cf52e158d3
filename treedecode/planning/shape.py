"""The sizes of a model that decide its memory and its speed."""

import collections
import importlib.util
from typing import Any, NamedTuple

from ..comm.shares import shares_of
from ..errors import InvalidRequest, Unavailable


class Cuts(NamedTuple):
    """How the parameters divide among the ranks that share a copy. Those not counted here divide among all of them."""

    kv_heads: int = 1  # The number of head groups must divide this.
    by_heads: int = 0  # These divide among the head groups only.
    whole: int = 0  # Every rank holds these.
    why_not: str | None = None  # If this is set, the model can only be replicated.


class Shape(NamedTuple):
    q_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    windows: tuple[int | None, ...]  # Each layer's sliding window, or None for full attention.
    parameters: int
    active_parameters: int  # One token reads this many. Unused experts and input embeddings do not count.
    position_limit: int | None
    hidden_size: int = 0
    cuts: Cuts = Cuts()
    fused: bool = False  # Whether its family has a fused step.


BUILT_IN = {
    "llama-3.1-8b": Shape(
        32, 8, 128, 128, (None,) * 32, 8_030_261_248, 7_504_924_672, 131_072, 4096, Cuts(8, 805_306_368, 266_240)
    )._replace(fused=True)
}


def load(source: str) -> Shape:
    """Reads the model's configuration, and none of its weights."""
    if source in BUILT_IN:
        return BUILT_IN[source]
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise Unavailable(f"a model other than {', '.join(BUILT_IN)} needs: pip install 'treedecode[transformers]'")
    from ..transformers.loading import load_config

    try:
        return from_config(load_config(source))
    except (AttributeError, ValueError) as error:
        raise InvalidRequest(f"cannot plan for {source!r}: {error}") from error


def from_config(config: Any) -> Shape:
    import torch
    import transformers

    from ..models.recognition import FUSED_TYPES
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
        text.hidden_size,
        _cuts_of(model, sizes),
        config.model_type in FUSED_TYPES,
    )


def _cuts_of(model: Any, sizes: dict[str, int]) -> Cuts:
    from ..models.cut_model import check_runs
    from ..models.cuts import CannotCut, Rule, plan_cuts

    try:
        plan = plan_cuts(model)
        check_runs(model.config, plan, shares_of("all", [0, 0], plan.kv_heads)[0])
    except CannotCut as reason:
        return Cuts(why_not=str(reason))
    totals = collections.Counter[str]()
    for name, size in sizes.items():
        totals[plan.rules.get(name, Rule()).division] += size
    return Cuts(plan.kv_heads, totals["heads"], totals["whole"] + totals["once"])
