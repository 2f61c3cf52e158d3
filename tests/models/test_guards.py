"""The ways in which a cache without tensors could go silently wrong."""

import copy
import itertools
import logging
import sys

import pytest
import torch
import transformers
from support import refused, run
from tiny import COMMON, assert_generates_as_stock, model_of, new_model, prompt

import treedecode
from treedecode.transformers import Document, attach
from treedecode.transformers.attention import cache_keyword
from treedecode.transformers.shortcuts import with_shortcuts


@pytest.fixture(scope="module")
def engine():
    with treedecode.Engine(device="cpu", cache_size="64MiB") as engine:
        yield engine


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("bloom", {}, "AttentionInterface"),
        ("mamba", {}, "none of its layers attends"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "RoPE"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "causal"),
        ("doge", {}, "cannot run exactly"),
    ],
)
def test_models_that_cannot_be_exact(engine, family, changes, cause):
    model, sequences = new_model(family, **changes), engine.stats()["sequences"]
    with refused(naming=cause):
        attach(model, engine)
    assert (model.config._attn_implementation, engine.stats()["sequences"]) == ("eager", sequences)


def test_settings_that_cannot_be_exact(engine):
    model, ids = new_model("llama", attention_dropout=0.1), prompt(20)
    cache, other = attach(model, engine), copy.deepcopy(model)
    attach(other, engine).free()
    for cause, call in [
        ("output_attentions", lambda: model.generate(ids, past_key_values=cache, output_attentions=True)),
        ("use_cache", lambda: model.generate(ids, past_key_values=cache, use_cache=False)),
        ("attention_mask", lambda: model(ids, torch.zeros(1, 1, 20, 20), past_key_values=cache)),
        ("attention_mask", lambda: model(ids, torch.ones(1, 7), past_key_values=cache)),
        ("holds no tensors", lambda: model.model(ids, **{cache_keyword(model): cache})),
        ("holds no tensors", lambda: new_model("llama")(ids, **{cache_keyword(model): cache})),
        ("another model", lambda: other(ids, past_key_values=cache)),
        ("gradient", lambda: model(ids, past_key_values=cache).logits.sum().backward()),
        ("batch of 1", lambda: model(prompt(3, rows=2), past_key_values=cache)),
        ("eval", lambda: model.train()(ids, past_key_values=cache)),
    ]:
        with refused(naming=cause):
            call()
    assert_generates_as_stock(model.eval(), cache, ids)
    cache.free()
    with refused(naming="freed"):
        model(ids, past_key_values=cache)


def test_keys_that_token_ids_do_not_explain_are_not_reused(engine):
    model, ids = model_of("llama"), prompt(30)
    with attach(model, engine) as cache, torch.no_grad():
        model(ids[:, :20], position_ids=torch.arange(5, 25)[None], past_key_values=cache)
        assert_generates_as_stock(model, cache, ids)
        assert_generates_as_stock(model, cache, None, inputs_embeds=torch.randn(1, 30, 64))
        assert_generates_as_stock(model, cache, ids)
        assert_generates_as_stock(model, cache, ids, assistant_model=new_model("llama", seed=1))


def test_a_call_that_fails_between_layers(engine):
    model, ids = new_model("llama"), prompt(90)

    def interrupt(*_):
        raise KeyboardInterrupt

    with attach(model, engine) as cache, torch.no_grad():
        model(ids[:, :40], past_key_values=cache)
        with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model(ids[:, 40:70], past_key_values=cache)
        torch.testing.assert_close(
            model(ids[:, 40:], past_key_values=cache).logits, model(ids).logits[:, 40:], rtol=0, atol=1e-3
        )


def interrupted_at(line_number, call):
    """Raises KeyboardInterrupt at the given line that our model code runs, and tells whether the call got that far."""
    lines = itertools.count()

    def trace(frame, event, _):
        if "treedecode/transformers" not in frame.f_code.co_filename or "fingerprint" in frame.f_code.co_filename:
            return None
        if event == "line" and (frame.f_code, frame.f_lineno) not in seen:
            seen.add((frame.f_code, frame.f_lineno))
            if next(lines) == line_number:
                raise KeyboardInterrupt
        return trace

    seen = set()
    sys.settrace(trace)
    try:
        with torch.enable_grad():  # This restores the mode if the interrupt falls inside torch's own `no_grad`.
            call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def test_ctrl_c_at_any_line_leaves_the_model_and_the_document_usable(engine):
    model, ids = new_model("llama", num_hidden_layers=1), prompt(12)
    with torch.no_grad():
        expected = model(ids).logits[:, -1]
    with Document(model, engine) as document:

        def ask():
            with_shortcuts(model, lambda: list(document.generate(ids, max_new_tokens=2)))

        for line_number in itertools.count():
            if not interrupted_at(line_number, ask):
                break
            assert model.config._attn_implementation == "eager"
            assert "forward" not in vars(model.model.norm)
            next(document.generate(ids, max_new_tokens=1))
            torch.testing.assert_close(document.logits, expected, rtol=0, atol=1e-3)
    assert line_number > 150


def test_an_argument_given_twice_is_not_dropped(engine):
    model, ids = model_of("llama"), prompt(5)
    with attach(model, engine) as cache:
        for call, name in [(model, "input_ids"), (model.generate, "inputs")]:
            with pytest.raises(TypeError, match=name):
                call(ids, past_key_values=cache, **{name: ids + 1})


def test_the_text_of_a_gemma_3_that_also_sees(engine):
    text = COMMON | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with attach(model, engine) as cache:
        assert_generates_as_stock(model, cache, prompt(40))


def test_logits_that_are_not_finite(engine):
    model = new_model("llama")
    model.model.norm.weight.data[0] = torch.nan
    with Document(model, engine, name="spoilt") as document, refused(treedecode.Error, naming="not finite"):
        document.generate(prompt(10))
    assert "spoilt" not in engine.names()


def test_the_core_loads_no_torch():
    run([sys.executable, "-c", "import sys, treedecode.cli.main; assert 'torch' not in sys.modules"])


@pytest.mark.mpi
def test_ranks_follow_the_first(world_flags):
    from mpi4py import MPI

    comm, model, ids = MPI.COMM_WORLD, model_of("llama"), prompt(30)
    torch.manual_seed(0)
    expected = model.generate(ids, do_sample=True, max_new_tokens=12)
    with treedecode.Engine(**world_flags("cpu")) as engine:
        cache = attach(model, engine)
        torch.manual_seed(comm.rank)
        drift = [lambda _, scores: scores + comm.rank * torch.arange(scores.shape[1])]
        found = model.generate(ids, past_key_values=cache, do_sample=True, max_new_tokens=12, logits_processor=drift)
        assert torch.equal(found, expected)
        answers = comm.allgather(
            list(Document(model, engine).generate(ids, temperature=1, seed=comm.rank, max_new_tokens=12))
        )
        assert answers == [answers[0]] * comm.size
        if comm.size > 1:
            with refused(naming="different tokens"):
                model.generate(prompt(30, seed=comm.rank), past_key_values=cache)


@pytest.mark.gpu
def test_which_models_decode_in_a_graph(caplog):
    plain, waiting, counting = (new_model("llama").cuda() for _ in range(3))
    waiting.model.norm.register_forward_hook(lambda module, given, out: out * out.isfinite().all().item())

    def scale_by_length(module, arguments, keywords):
        cache = keywords.get("cache", keywords.get("past_key_values"))
        return arguments, keywords | {"hidden_states": keywords["hidden_states"] * (1 + cache.get_seq_length() / 99)}

    counting.model.layers[0].self_attn.register_forward_pre_hook(scale_by_length, with_kwargs=True)
    ids = prompt(30, device="cuda")
    with treedecode.Engine(device="cuda", cache_size="64MiB") as engine, caplog.at_level(logging.INFO):
        for model, message in [(waiting, "waits for the GPU"), (counting, "length in Python"), (plain, "in a CUDA")]:
            caplog.clear()
            with Document(model, engine) as document:
                assert (
                    list(document.generate(ids, max_new_tokens=9))
                    == model.generate(ids, max_new_tokens=9)[0, 30:].tolist()
                )
            assert message in caplog.text
