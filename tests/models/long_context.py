"""Tiny models of the long-context families. Their windows, chunks and short RoPE end within 40 tokens."""

import copy
import functools

import torch

if __package__:
    from . import shrinking
else:
    import shrinking

HYBRIDS = ["qwen3_5_text", "qwen3_next", "nemotron_h", "granitemoehybrid", "lfm2", "jamba", "falcon_h1", "kimi_linear"]
OTHERS = ["gemma3_text", "gemma3n_text", "gemma4_text", "llama4_text", "phi3", "glm4", "deepseek_v2", "deepseek_v3"]
FAMILIES = [*HYBRIDS, *OTHERS, "gemma3", "mistral3"]
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
CHANGES = {"phi3": {"original_max_position_embeddings": 40, "rope_parameters": LONGROPE}}


def new_model(family, **changes):
    return shrinking.build(shrinking.tiny_config(family, **copy.deepcopy(CHANGES.get(family, {})) | changes))


@functools.cache
def model_of(family, device="cpu"):
    return new_model(family).to(device)


def one_pass(model, ids):
    with torch.no_grad():
        return model(input_ids=ids, use_cache=False).logits[0]


def logits_for(model, ids, places):
    """Returns the logits that choose the tokens at these negative indices. With `longrope`, each needs its own pass."""
    if "longrope" in str(getattr(model.config, "rope_parameters", None)):
        return torch.stack([one_pass(model, ids[:, :place])[-1] for place in places])
    return one_pass(model, ids[:, :-1])[list(places)]


def assert_is_one_pass(model, ids, logits):
    """The last of `ids` were chosen from these logits."""
    torch.testing.assert_close(logits, logits_for(model, ids, range(-len(logits), 0)), rtol=0, atol=1e-3)


def assert_answers_as_one_pass(model, document, ids):
    """Returns how many tokens were cached."""
    cached = []
    tokens = document.generate(ids, max_new_tokens=4, stop=[], progress=lambda done, _: cached.append(done))
    answer, logits = zip(*((token, document.logits.clone()) for token in tokens), strict=True)
    assert_is_one_pass(model, torch.hstack([ids, ids.new_tensor([answer])]), torch.cat(logits))
    return cached[0]
