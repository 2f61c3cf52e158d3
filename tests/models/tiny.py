"""Tiny random models of each supported family."""

import functools
import inspect
import string

import numpy as np
import tokenizers
import torch
import transformers

torch.set_num_threads(1)  # Tiny models gain nothing from more, and idle threads would take the ranks' cores.
VOCABULARY = 96
# Older versions of transformers cannot keep a control token in a message as text, so we refuse such a message.
SANITIZES = (
    "sanitize_control_tokens" in inspect.signature(transformers.PreTrainedTokenizerBase.apply_chat_template).parameters
)
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "initializer_range": 0.15,  # large enough for attention to matter
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 9},
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": {},
    "gemma2": MIXED | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3_text": MIXED | {"query_pre_attn_scalar": 4},
    "gpt_oss": MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    "deepseek_v3": LATENT | EXPERTS | {"num_key_value_heads": 4, "head_dim": 8, "first_k_dense_replace": 1},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "qwen2_moe": MIXED | {"use_sliding_window": True, "num_experts": 4, "shared_expert_intermediate_size": 16},
}


def new_model(family, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES.get(family, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@functools.cache
def model_of(family, device="cpu"):
    return new_model(family).to(device)


def fixture_model(family="llama"):
    """Its weights come from integer arithmetic, so they are the same on every machine and version."""
    model = new_model(family)
    for number, (_, weights) in enumerate(sorted(model.named_parameters())):
        values = (np.arange(weights.numel()) ** 2 * (2 * number + 3) % 1009 - 504) / 2048
        weights.data.copy_(torch.tensor(values).view(weights.shape) + (weights.ndim == 1))
    return model


def prompt(tokens, rows=1, seed=0, device="cpu"):
    return torch.randint(2, VOCABULARY, (rows, tokens), generator=torch.Generator().manual_seed(seed)).to(device)


def new_tokenizer(template=None, special=("<|end|>",), added=(), sentencepiece=False):
    """Each character is one token, so a text has only one spelling. The first special token ends a reply."""
    characters = string.printable + "\u2581\u20ac"
    core = tokenizers.Tokenizer(tokenizers.models.BPE({character: i for i, character in enumerate(characters)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    if sentencepiece:
        core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        core.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first", split=False)
    core.add_special_tokens(list(special))
    core.add_tokens([tokenizers.AddedToken(text, special=False, normalized=False) for text in added])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=special[0], chat_template=template)


def assert_generates_as_stock(model, cache, ids, **keywords):
    """Returns the tokens."""
    keywords = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True} | keywords
    torch.manual_seed(1)
    expected = model.generate(ids, **keywords)
    torch.manual_seed(1)
    found = model.generate(ids, past_key_values=cache, **keywords)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(torch.cat(found.logits), torch.cat(expected.logits), rtol=0, atol=1e-3)
    return found.sequences
