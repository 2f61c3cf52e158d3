"""The fused step on one rank, against the stock modules."""

import copy
import logging

import long_context
import pytest
import torch
from tiny import new_model, prompt
from torch.multiprocessing.reductions import StorageWeakRef

import treedecode
from treedecode.kernels.cpu.attend import supported_instruction_sets
from treedecode.transformers import Document
from treedecode.transformers.fused_check import fused_model

EXPERTS = {"num_experts": 40, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "vocab_size": 101, "intermediate_size": 4400},
    "mistral": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 80},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]},
}
KERNELS = [
    *(pytest.param({"device": "cpu", "kernel": name, "threads": 2}, id=name) for name in supported_instruction_sets()),
    pytest.param({"device": "cuda"}, id="cuda", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module", params=KERNELS)
def engine(request):
    with treedecode.Engine(**request.param, cache_size="64MiB") as engine:
        yield engine


def model_of(family, engine, **changes):
    model = new_model(family, **FAMILIES[family] | changes)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    return model.to(engine.device)


def logits_of(model, engine, graph=True):
    """The tokens do not depend on the model, so that every run sees the same ones."""
    ids = prompt(140)[0].tolist()
    with Document(model, engine, graph=graph) as document:
        document.generate(ids[:100], max_new_tokens=2)
        return torch.cat([document._step(token).to(torch.float32, copy=True) for token in ids[100:]])


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_as_exact_as_the_stock_modules(engine, caplog, family):
    model = model_of(family, engine).bfloat16()
    exact = copy.deepcopy(model).float()
    expected = logits_of(exact, engine, graph=False)
    with caplog.at_level(logging.INFO, "treedecode"):
        torch.testing.assert_close(logits_of(exact, engine), expected, rtol=0, atol=1e-3)
        fused, stock = ((logits_of(model, engine, graph) - expected).norm(dim=1).median() for graph in (True, False))
    assert caplog.text.count("with the fused step") == 2
    assert fused < 1.1 * stock


def mix(layer, q, k, v, options):
    """Stands in for attention."""
    return (q + (k + v).repeat_interleave(2, dim=1)).tanh()


def one_by_one(step, ids, positions):
    return torch.cat([step(ids[i : i + 1], positions[i : i + 1], mix) for i in range(len(ids))])


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "tokens"), [("llama", 5), ("qwen3", 32), ("qwen3_moe", 12), ("qwen2", 33)])
def test_a_batch_on_tensor_cores_is_as_exact_as_its_tokens_alone(family, tokens):
    with treedecode.Engine(device="cuda", cache_size="64MiB") as engine, torch.no_grad():
        model = model_of(family, engine).bfloat16()
        ids, positions = prompt(tokens, device=engine.device).T, 37 * torch.arange(tokens, device="cuda")[:, None]
        expected = one_by_one(fused_model(copy.deepcopy(model).float(), engine, 1), ids, positions)
        alone = one_by_one(fused_model(model, engine, 1), ids, positions)
        together = fused_model(model, engine, tokens)(ids, positions, mix)
    assert (together - expected).norm(dim=1).median() < 1.5 * (alone - expected).norm(dim=1).median()


@pytest.mark.parametrize(
    ("family", "tokens"),
    [("llama", 3), ("qwen3", 2), ("qwen3_moe", 4), ("qwen3_moe", 8), ("llama", 9), ("qwen3_moe", 12)],
)
def test_a_batch_equals_its_tokens_alone(engine, family, tokens):
    model = model_of(family, engine, **{"norm_topk_prob": False} if family == "qwen3_moe" else {}).half()
    ids, positions = prompt(tokens, device=engine.device).T, 37 * torch.arange(tokens, device=engine.device)[:, None]
    alone, together = (fused_model(model, engine, count) for count in (1, tokens))
    with torch.no_grad():
        expected = one_by_one(alone, ids, positions)
        torch.testing.assert_close(together(ids, positions, mix), expected, rtol=0, atol=1e-2)
        if engine.device != "cpu":
            from treedecode.models.fused_batch import join_projections

            join_projections(model)
            torch.testing.assert_close(together(ids, positions, mix), expected, rtol=0, atol=1e-2)


def test_a_long_text_keeps_its_rope_beside_a_short_one(engine):
    """The switch lies beyond the positions at which the fused step is tried."""
    rope = long_context.LONGROPE | {"original_max_position_embeddings": 1100}
    model, ids = model_of("qwen2", engine, rope_parameters=rope), prompt(1110, device=engine.device)
    with Document(model, engine) as document:
        answer = document.generate(ids, max_new_tokens=2)
        first = next(answer)
        long_context.one_pass(model, ids[:, :5])
        text = torch.hstack([ids, ids.new_tensor([[first, next(answer)]])])
        long_context.assert_is_one_pass(model, text, document.logits)


def test_weights_that_are_changed_or_replaced_are_seen(engine):
    model, ids = model_of("qwen3", engine), prompt(20, device=engine.device)
    with Document(model, engine) as document:
        for change in (lambda: model.lm_head.weight.data.neg_(), lambda: model.half().float()):
            with torch.inference_mode():
                list(document.generate(ids, max_new_tokens=2))
            change()
            document.cache.reset()
            long_context.assert_answers_as_one_pass(model, document, ids)


def test_weights_outlast_a_step_that_uses_them_and_no_longer(engine):
    if engine.device != "cpu":
        pytest.skip("a GPU's graph holds no tensors of the model")
    model, ids = model_of("qwen3", engine), prompt(20)
    with Document(model, engine) as document:
        expected, answer = list(document.generate(ids, max_new_tokens=4)), document.generate(ids, max_new_tokens=4)
        weights = StorageWeakRef(model.lm_head.weight.untyped_storage())
        model.lm_head.weight.data = model.lm_head.weight.data.clone()
        assert (list(answer), weights.expired()) == (expected, False)
    assert weights.expired()


class Wrapped(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments, **keywords):
        return self.inner(*arguments, **keywords)


@pytest.mark.parametrize("name", ["lm_head", "model.rotary_emb", "model.layers.0"])
def test_a_replaced_module_is_used(engine, name):
    model = model_of("qwen3", engine)
    longer_head = torch.nn.Linear(64, 200, device=engine.device)
    model.set_submodule(name, longer_head if name == "lm_head" else Wrapped(model.get_submodule(name)))
    longer_head.bias.data[96:] = -100  # The model has no embeddings for those tokens.
    with Document(model, engine) as document:
        long_context.assert_answers_as_one_pass(model, document, prompt(20, device=engine.device))


def test_a_model_that_computes_something_else_keeps_its_own_modules(engine, caplog, monkeypatch):
    from transformers.models.llama import modeling_llama

    model = model_of("llama", engine)
    with caplog.at_level(logging.INFO, "treedecode"):
        with model.model.layers[1].register_forward_hook(lambda _, __, output: 2 * output):
            torch.testing.assert_close(logits_of(model, engine), logits_of(model, engine, False), rtol=0, atol=1e-3)
        monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
        torch.testing.assert_close(logits_of(model, engine), logits_of(model, engine, False), rtol=0, atol=1e-3)
    assert "has hooks" in caplog.text
    assert "differs from the model's own" in caplog.text
    assert "with the fused step" not in caplog.text


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_p": 0.9, "seed": 1}], ids=str)
def test_running_ahead_changes_no_token_and_ends_at_the_stop(engine, sampling):
    model, ids = model_of("qwen2", engine), prompt(50)
    with Document(model, engine, graph=False) as eager, Document(model, engine) as ahead:
        stop = list(eager.generate(ids, max_new_tokens=20, **sampling))[-5:]
        for keywords in ({"max_new_tokens": 20}, {"stop": stop}):
            assert list(ahead.generate(ids, **keywords, **sampling)) == list(
                eager.generate(ids, **keywords, **sampling)
            )
            assert ahead.cache.tokens.tolist() == eager.cache.tokens.tolist()
            assert ahead.cache.sequences[0].length() == eager.cache.length
            torch.testing.assert_close(ahead.logits, eager.logits, rtol=0, atol=1e-3)
