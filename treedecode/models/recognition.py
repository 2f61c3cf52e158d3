"""Decides whether the fused step computes what a model's own modules would."""

from typing import Any

import torch

FUSED_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
PLAIN_MODULES = (torch.nn.Linear, torch.nn.Embedding, torch.nn.ModuleList, torch.nn.SiLU)
MOST_ROW_BYTES = 1 << 16  # A thread block holds two rows of a matrix in its registers.


def why_not_fused(model: Any) -> str | None:
    config = model.config
    if config.model_type not in FUSED_TYPES or not type(model).__name__.endswith("ForCausalLM"):
        return f"there is none for {config.model_type}"
    if config.hidden_act != "silu" or model.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"there is none for {config.hidden_act} in {model.dtype}"
    for name, module in model.named_modules():
        if not _is_stock(module, patched=module is model):
            return f"{name or 'the model'} is a custom module, or has hooks"
    if model.model.layers[0].self_attn.head_dim % 8 or getattr(config, "num_experts_per_tok", 0) > 32:
        return "its head size or number of experts does not suit the kernels"
    if model.model.rotary_emb.rope_type == "longrope":
        return "its RoPE changes with the text's length"
    for name, weight in model.named_parameters():
        is_plain = type(weight) is torch.nn.Parameter and weight.is_contiguous()
        if not is_plain or (weight.dtype, weight.device) != (model.dtype, model.device):
            return f"{name} is not a plain tensor with the model's dtype and device"
        row = weight.shape[-1] * (config.num_experts_per_tok if name.endswith("experts.down_proj") else 1)
        has_odd_rows = weight.ndim > 1 and (weight.shape[-1] % 8 or row * weight.itemsize > MOST_ROW_BYTES)
        if weight.is_cuda and (has_odd_rows or weight.data_ptr() % 16):
            return f"the rows of {name} do not suit the kernels"
    return None


def _is_stock(module: Any, patched: bool) -> bool:
    """The hooks of cut weights are expected, and so is the `forward` that `attach` has `patched`."""
    added = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    added += [vars(module)["forward"]] if "forward" in vars(module) and not patched else []
    if any(not getattr(getattr(call, "func", call), "__module__", "").startswith(__package__) for call in added):
        return False
    return type(module) in PLAIN_MODULES or type(module).forward.__module__.startswith("transformers.")
