"""How a model is changed for a CUDA graph. What changes, and what it gives, does not depend on the device."""

import long_context
import pytest
import torch
from tiny import FAMILIES, new_model, prompt

import treedecode
from treedecode.transformers import attach
from treedecode.transformers.capturable import as_in_a_graph
from treedecode.transformers.shortcuts import with_shortcuts
from treedecode.transformers.traits import dry_run

OTHER_NORMS = ("gpt_oss", "gpt2")


def replaced(model):
    return [module for module in model.modules() if "forward" in vars(module)]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_stay_and_the_model_is_put_back(family):
    model, ids = new_model(family), prompt(5)
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    expected = model(ids).logits
    fused, logits = with_shortcuts(model, lambda: (replaced(model), model(ids).logits))
    assert bool(fused) == (family not in OTHER_NORMS)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-5)
    assert not replaced(model)


@pytest.mark.parametrize("family", [*FAMILIES, *long_context.HYBRIDS, "gemma4_text", "deepseek_v2"])
def test_no_value_is_read_back_within_a_step(family):
    model, ids = new_model(family) if family in FAMILIES else long_context.new_model(family), prompt(1)
    with treedecode.Engine(device="cpu", cache_size="8MiB") as engine, attach(model, engine) as cache:
        settings, state = model.config.to_dict(), cache.traits.recurrence.zeros(1)
        with torch.profiler.profile() as profile:
            as_in_a_graph(model, lambda: dry_run(model, ids, ids, cache.stand_in(5, state)))
    operations = {event.name for event in profile.events()}
    assert "aten::embedding" in operations
    assert not operations & {"aten::item", "aten::nonzero"}
    assert model.config.to_dict() == settings


def test_a_users_forward_and_mixed_dtypes_are_left_alone():
    layer, states = new_model("llama").model.layers[0], torch.randn(3, 64).bfloat16()
    layer.input_layernorm.forward = torch.neg
    expected = layer.post_attention_layernorm(states)
    kept, found = with_shortcuts(layer, lambda: (layer.input_layernorm.forward, layer.post_attention_layernorm(states)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert kept is layer.input_layernorm.forward is torch.neg
