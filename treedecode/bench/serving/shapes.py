"""The models that `bench model` runs, with random weights."""

from typing import Any

import tokenizers
import torch
import transformers

from ... import Engine
from ...comm.shares import shares_of
from ...engine.engine import rank_of
from ...models.cut_model import cut_model, fill_randomly
from ...models.cuts import plan_cuts
from ...models.joining import cut_over_ranks

SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "vocab_size",
    "num_attention_heads",
    "num_key_value_heads",
)
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
LATENT = {"q_lora_rank": None, "first_k_dense_replace": 1, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "llama-8b": ("llama", (32, 4096, 14336, 128256, 32, 8), {}),
    "llama-70b": ("llama", (80, 8192, 28672, 128256, 64, 8), {}),
    "llama-1b": ("llama", (16, 2048, 8192, 128256, 32, 8), {}),
    "llama-135m": ("llama", (30, 576, 1536, 49152, 9, 3), {}),  # This is SmolLM2-135M.
    "qwen3-30b-a3b": ("qwen3_moe", (48, 2048, 6144, 151936, 32, 4), EXPERTS | {"head_dim": 128}),
    "qwen3.5-9b": ("qwen3_5_text", (32, 4096, 12288, 248320, 16, 4), {}),
    "deepseek-v2-lite": ("deepseek_v2", (27, 2048, 10944, 102400, 16, 16), LATENT | {"n_routed_experts": 64}),
    "tiny": ("llama", (2, 512, 256, 1000, 32, 8), {}),
}


def config_of(shape: str) -> Any:
    family, sizes, more = SHAPES[shape]
    settings = dict(zip(SIZES, sizes, strict=True)) | more | {"max_position_embeddings": 1 << 30}
    return transformers.AutoConfig.for_model(family, **settings)


def word_tokenizer(shape: str) -> Any:
    """Its words are w0, w1 and so on."""
    words = {f"w{token}": token for token in range(config_of(shape).vocab_size)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def _new_model(shape: str, device: str) -> Any:
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config_of(shape), dtype=torch.bfloat16).eval()


def whole_model(shape: str, device: str) -> Any:
    torch.manual_seed(0)
    return _new_model(shape, device)


def lone_share(shape: str, device: str, parts: int) -> Any:
    """Returns the first rank's share of so many, whose sums over the ranks are left out."""
    model = _new_model(shape, "meta")
    plan = plan_cuts(model)
    cut_model(model, plan, shares_of("all", [0] * parts, plan.kv_heads)[0], lambda tensor: tensor)
    fill_randomly(model, device)
    return model


def cut_over(engine: Engine, shape: str, layout: str) -> Any:
    model = _new_model(shape, "meta")
    plan = plan_cuts(model)
    cut_over_ranks(model, plan, engine, layout, shares_of(layout, rank_of(engine).topology.node_of, plan.kv_heads))
    fill_randomly(model, engine.device)
    return model


def bytes_read(model: Any) -> int:
    """A token reads one row of the embedding, and only the experts that it is routed to."""
    experts = getattr(model.config, "n_routed_experts", None) or getattr(model.config, "num_experts", 1)
    routed = getattr(model.config, "num_experts_per_tok", 1) / experts
    sizes = (weight.nbytes * (routed if ".experts." in name else 1) for name, weight in model.named_parameters())
    return int(sum(sizes)) - model.get_input_embeddings().weight.nbytes
