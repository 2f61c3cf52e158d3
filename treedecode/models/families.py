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


def _mlp(name: str) -> dict[str, str]:
    return _block(name, "gate_proj up_proj", "down_proj")


_ATTENTION = _block("self_attn", "q_proj k_proj v_proj sinks", "o_proj")
_FUSED_MLP = _block("mlp", "gate_up_proj", "down_proj", "packed_colwise")
_LATENT = _block("self_attn", "q_proj q_b_proj kv_b_proj", "o_proj") | _mlp("mlp") | _mlp("mlp.shared_experts")
_LFM2 = _block("self_attn", "q_proj k_proj v_proj", "out_proj") | _block("feed_forward", "w1 w3", "w2")
# The keys are those of the text model, and the names lie within each of its layers.
ADDITIONS = {
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "falcon_h1": _ATTENTION | _mlp("feed_forward"),
    "glm": _FUSED_MLP,
    "glm4": _FUSED_MLP,
    "glm4_moe": _mlp("mlp.shared_experts"),
    "glm4_moe_lite": _LATENT,
    "gpt2": _block("attn", "c_attn", "c_proj", "qkv_colwise") | _block("mlp", "c_fc", "c_proj"),
    "gpt_oss": _ATTENTION,
    "granitemoehybrid": _block("shared_mlp", "input_linear", "output_linear", "packed_colwise"),
    "jamba": _mlp("feed_forward"),
    "kimi_k2": _LATENT,
    "kimi_linear": _LATENT,
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "llama4_text": dict.fromkeys(["feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj"], "replicate"),
    "nemotron_h": _mlp("mixer") | _mlp("mixer.shared_experts"),
    "phi3": _FUSED_MLP,
    "qwen2_moe": _mlp("mlp.shared_expert"),
}


def styles_of(model: Any) -> dict[str, str]:
    """Returns the style of each module and parameter that has one, by its full name."""
    plan, added = model._tp_plan or {}, ADDITIONS.get(model.config.get_text_config(decoder=True).model_type, {})
    styles: dict[str, str] = {}
    for name, part in (*model.named_modules(), *model.named_parameters()):
        pattern = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)
        if style := added.get(pattern.partition(".*.")[2]) or plan.get(pattern):
            styles.setdefault(name, style)
        if getattr(part, "activation_sparsity", 0):  # Gemma 3n gates by the spread of all outputs.
            styles[f"{name}.gate_proj"] = GATHERED[0]
    return styles
