"""The sizes of a model that decide its memory and its speed."""

import collections
import functools
import importlib.util
from typing import Any, NamedTuple

from ..api.geometry import Geometry, PerLayer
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
    kv_heads: PerLayer  # These three describe the layers that cache keys.
    head_dim: PerLayer
    value_dim: PerLayer
    windows: tuple[int | None, ...]  # Each attention's window or chunk, or None if it sees all tokens.
    parameters: int
    active_parameters: int  # One token reads this many. Unused experts and input embeddings do not count.
    position_limit: int | None
    hidden_size: int = 0
    cuts: Cuts = Cuts()
    fused: bool = False  # Whether its family has a fused step.
    sources: tuple[int, ...] = ()  # If some layers share keys, this has the cached layer that each attention reads.
    retain: tuple[int | None, ...] | None = None
    is_latent: bool = False
    state_numbers: int = 0  # This is the size of a sequence's recurrent state.
    layers_without_attention: int = 0
    divides_prefill: bool = True  # Whether copies of the weights can each take a part of a chunk.

    @property
    def reads(self) -> list[tuple[int, int | None]]:
        return list(zip(self.sources or range(len(self.windows)), self.windows, strict=True))


@functools.lru_cache(64)
def geometry_of(shape: Shape, dtype: str, head_groups: int = 1) -> Geometry:
    """Describes the cache of one head group."""
    layers = len({layer for layer, _ in shape.reads})
    whole = Geometry.parse(
        shape.kv_heads, shape.head_dim, dtype, layers, shape.value_dim, shape.is_latent, shape.retain
    )
    return whole.with_heads(lambda heads: heads // head_groups)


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

    from ..models.probe import stand_in, without_values
    from ..models.recognition import FUSED_TYPES
    from ..transformers.compatibility import traits_of
    from ..transformers.loading import auto_class
    from ..transformers.position_limit import position_limit

    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    with without_values():
        traits = traits_of(stand_in(type(model), model.config))
    text, geometry = config.get_text_config(decoder=True), Geometry.parse(**traits.geometry)
    sources, windows = zip(*traits.reads, strict=True)

    def setting(*names: str) -> Any:
        return next(filter(None, (getattr(text, name, None) for name in names)), None)

    sizes = {name: weights.numel() for name, weights in model.named_parameters()}
    experts = setting("n_routed_experts", "num_local_experts", "num_experts") or 1
    unused = sum(size for name, size in sizes.items() if ".experts." in name) * (
        1 - (setting("num_experts_per_tok") or 1) / experts
    )
    embeddings = model.get_input_embeddings().weight
    unused += 0 if embeddings is model.get_output_embeddings().weight else embeddings.numel()
    return Shape(
        text.num_attention_heads,
        geometry.kv_heads,
        geometry.head_dim,
        geometry.value_dim,
        windows,
        sum(sizes.values()),
        sum(sizes.values()) - round(unused),
        position_limit(config),
        text.hidden_size,
        _cuts_of(model, sizes),
        config.model_type in FUSED_TYPES,
        sources if traits.shares_keys else (),
        geometry.retain,
        geometry.values_in_keys,
        sum(traits.recurrence.sizes),
        max(text.num_hidden_layers - len(windows), 0),
        not traits.runs_by_rows,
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
