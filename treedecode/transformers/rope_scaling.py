"""Turns on a RoPE scaling, such as YaRN, in the way that model cards describe."""

from typing import Any

from .. import checks
from ..errors import InvalidRequest

COMMON = ("rope_type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
LENGTH = "original_max_position_embeddings"
# For each type, these keys are needed, and those may follow.
KEYS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "yarn": (
        ("factor",),
        (LENGTH, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", LENGTH), ()),
}


def scale_rope(config: Any, scaling: Any) -> None:
    """Keeps what `scaling` does not mention, such as `rope_theta`. With several RoPEs, it changes the full layers'."""
    if not isinstance(scaling, dict):
        raise InvalidRequest(f"rope_scaling (--rope-scaling) must be a map, not {checks.shown(scaling)}")
    text, given = config.get_text_config(decoder=True), dict(scaling)
    rope = getattr(text, "rope_parameters", None) or {}
    is_unused = getattr(text, "position_embedding_type", "rope") in (None, "nope")  # Granite 4 lists one all the same.
    if is_unused or not (rope := rope.get("full_attention", rope)).get("rope_type"):
        raise InvalidRequest(f"rope_scaling (--rope-scaling) needs a model with RoPE, and {config.model_type} has none")
    if rope["rope_type"] not in KEYS:
        raise InvalidRequest(f"rope_scaling (--rope-scaling) cannot change a RoPE of type {rope['rope_type']}")
    given.setdefault("rope_type", given.pop("type", rope["rope_type"]))  # Older cards say "type".
    needed, optional = KEYS[checks.choice("the rope_type of rope_scaling", given["rope_type"], KEYS)]
    checks.known_keywords("key of rope_scaling", given, (*COMMON, *needed, *optional))
    kept = {key: value for key, value in rope.items() if key in COMMON or given["rope_type"] == rope["rope_type"]}
    scaled = ({LENGTH: text.max_position_embeddings} if LENGTH in optional else {}) | kept | given
    if missing := [key for key in needed if key not in scaled]:
        raise InvalidRequest(f"a rope_scaling of type {scaled['rope_type']} needs {missing[0]}")
    for key, value in given.items():
        is_number = key not in ("rope_type", "mrope_section", "mrope_interleaved", "truncate")
        if is_number and not (type(value) in (int, float) and (1 if key == "factor" else 0) <= value < 1e18):
            raise InvalidRequest(f"the {key} of rope_scaling cannot be {checks.shown(value)}")
    rope.clear()
    rope.update(scaled)
    if LENGTH in scaled and hasattr(text, LENGTH):  # Phi's own setting would take its place.
        setattr(text, LENGTH, scaled[LENGTH])
