"""Builds a tiny random model of any type, by shrinking the sizes that its default configuration has."""

import contextlib

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, LAYERS, MOST_PARAMETERS = 96, 4, 20_000_000
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input padded_vocab_size",
    64: "hidden_size d_model n_embd dim embed_dim word_embed_proj_dim embedding_size lru_width mamba_d_ssm hidden_dim "
    "input_embedding_size output_embedding_size emb_dim",
    48: "intermediate_size ffn_dim n_inner d_ff dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dim_ff "
    "block_ff_dim intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head "
    "n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads swa_num_attention_heads",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads "
    "zero_expert_num num_experts_per_token swa_num_key_value_heads",
    16: "head_dim kv_channels moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size "
    "shared_intermediate_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank qk_nope_head_dim v_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_chunk_size chunk_size mamba_head_dim mamba_d_head "
    "swa_head_dim router_hidden_size shape_embed_dim pronunciation_embed_dim",
    8: "qk_rope_head_dim rotary_dim mamba_d_state ssm_state_size state_size mamba_n_heads mamba_num_heads "
    "n_mamba_heads hidden_size_per_layer_input laurel_rank mamba_dt_rank adapter_rank",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers moe_layer_start_index",
    32: "global_head_dim",
    24: "attention_chunk_size floor_scale",
    9: "sliding_window sliding_window_size attention_window_size window_size",
    8192: "max_position_embeddings n_positions",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()} | {"initializer_range": 0.1}
DERIVED = ("per_layer_config", "qk_head_dim", "model_type", "transformers_version")
CHANGES = {
    "falcon_h1": {"mamba_d_head": 8},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "gemma4_unified_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "bailing_hybrid": {"num_expert_group": 1},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8}, "ffn_config": {"ffn_hidden_size": 64}},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    # These two fill tables with an entry for each pair of positions.
    "prophetnet": {"num_decoder_layers": 2, "num_encoder_layers": 2, "ngram": 1, "max_position_embeddings": 512},
    "openai-gpt": {"n_positions": 512},
}


def causal_types():
    return sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _settings(default):
    given, layers = default.to_dict(), getattr(default, "num_hidden_layers", None)
    settings = {"is_decoder": True} if "is_decoder" in given else {}
    for name, value in given.items():
        if isinstance(part := vars(default).get(name), transformers.PreTrainedConfig):
            settings[name] = part.to_dict() | _settings(part)
            for derived in DERIVED[:2]:
                settings[name].pop(derived, None)
        elif isinstance(value, list | tuple) and len(value) == layers and name not in DERIVED:
            kinds = (
                [SMALL[name]] if name in SMALL else list(dict.fromkeys(value)) if str(value[0]) == value[0] else value
            )
            settings[name] = (list(kinds) * LAYERS)[:LAYERS]
        elif name in SMALL and (isinstance(value, int | float) or name in ("head_dim", "num_key_value_heads")):
            settings[name] = SMALL[name]
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            settings[name] = 0 if name == "pad_token_id" else 1
    if "kv_lora_rank" in given:
        settings |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in given else {})
    return settings | CHANGES.get(default.model_type, {})


def tiny_config(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_settings(kind()) | changes)


def build(config, seed=0):
    kind = transformers.AutoModelForCausalLM
    if config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        kind = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        if (count := kind.from_config(config, attn_implementation="eager").num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(seed)
    model = kind.from_config(config, attn_implementation="eager").float().eval()
    with contextlib.suppress(AttributeError):
        model.generation_config.eos_token_id = None
    return model
