"""Completes the tensor-parallel plans of transformers, which map a module's or parameter's name to a style."""

import re
from typing import Any

# A "colwise" module's outputs are cut. Where it fuses several projections, each of these sections is cut alike.
SECTIONS = {"colwise": 1, "unit_colwise": 1, "packed_colwise": 2, "qkv_colwise": 3}
# A "rowwise" module's inputs are cut, so its outputs are summed over the ranks.
ROWWISE = ("rowwise", "unit_rowwise", "rowwise_split_input", "rowwise_rep")
# The code after these needs all of their outputs. They stay whole, which saves an exchange.
GATHERED = ("colwise_gather_output", "colwise_rep")
# These stay whole too, except for experts and the vocabulary, which are recognised without a plan.
OTHERS = (
    "embedding_colwise",
    "embedding_rowwise",
    "local_params",
    "mla_kv_a_proj",
    "moe_tp_experts",
    "replicate",
    "replicated_with_grad_allreduce",
)
STYLES = (*SECTIONS, *ROWWISE, *GATHERED, *OTHERS)


def _block(name: str, colwise: str, rowwise: str, style: str = "colwise") -> dict[str, str]:
    return {f"{name}.{part}": style for part in colwise.split()} | {f"{name}.{rowwise}": "rowwise"}


_ATTENTION, _MLP = "model.layers.*.self_attn", "model.layers.*.mlp"
_FUSED_MLP = _block(_MLP, "gate_up_proj", "down_proj", "packed_colwise")
_LATENT = (
    _block(_ATTENTION, "q_proj q_b_proj kv_b_proj", "o_proj")
    | _block(_MLP, "gate_proj up_proj", "down_proj")
    | _block(f"{_MLP}.shared_experts", "gate_proj up_proj", "down_proj")
)
ADDITIONS = {
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "glm": _FUSED_MLP,
    "glm4": _FUSED_MLP,
    "gpt2": _block("transformer.h.*.attn", "c_attn", "c_proj", "qkv_colwise")
    | _block("transformer.h.*.mlp", "c_fc", "c_proj"),
    "gpt_oss": _block(_ATTENTION, "q_proj k_proj v_proj sinks", "o_proj"),
    "phi3": _FUSED_MLP,
    "qwen2_moe": _block(f"{_MLP}.shared_expert", "gate_proj up_proj", "down_proj"),
}


def styles_of(model: Any) -> dict[str, str]:
    """Returns the style of each module and parameter that has one, by its full name."""
    plan = (model._tp_plan or {}) | ADDITIONS.get(model.config.model_type, {})
    names = (name for name, _ in (*model.named_modules(), *model.named_parameters()))
    return {name: plan[pattern] for name in names if (pattern := re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)) in plan}
