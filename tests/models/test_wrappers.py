"""Models as people really hold them: with adapters, compiled, offloaded or pickled."""

import pickle

import pytest
import torch
import transformers
from support import refused
from tiny import assert_generates_as_stock, new_model, new_tokenizer, prompt

import treedecode
from treedecode.transformers import Document, attach

IDS = prompt(30)


@pytest.fixture
def engine():
    with treedecode.Engine(device="cpu", cache_size="64MiB") as engine:
        yield engine


def assert_works(model, engine):
    with attach(model, engine) as cache, torch.no_grad():
        found = model(input_ids=IDS, past_key_values=cache).logits
        torch.testing.assert_close(found, model(input_ids=IDS).logits, rtol=0, atol=1e-3)
        expected = assert_generates_as_stock(model, cache, IDS)
        assert cache.get_seq_length() == 35
    for _ in range(2):
        with Document(model, engine, name="report") as document:
            assert list(document.generate(IDS, max_new_tokens=6)) == expected[0, 30:].tolist()


def test_peft(engine):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(new_model("llama"), lora).eval()
    assert_works(model, engine)
    with refused(naming="adapter_names"):
        model.generate(IDS, past_key_values=attach(model, engine), adapter_names=["__base__"], max_new_tokens=1)
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with refused(naming="PromptTuningConfig"):
        attach(peft.get_peft_model(new_model("llama"), tuning).eval(), engine)


def test_a_compiled_model(engine):
    assert_works(torch.compile(new_model("llama", num_hidden_layers=1), backend="eager"), engine)


def test_a_compiled_layer(engine):
    model = new_model("llama", num_hidden_layers=1)
    model.model.layers[0].compile(backend="eager", fullgraph=True)
    with refused(naming="fullgraph"):
        attach(model, engine)
    model.model.layers[0].compile(backend="eager")
    assert_works(model, engine)


def test_an_offloaded_model(engine, tmp_path):
    pytest.importorskip("accelerate")
    new_model("llama").save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"], "cpu")
    keywords = {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path / "offloaded"}
    assert_works(new_model("llama"), engine)  # The named document is the same with and without offloading.
    assert_works(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **keywords), engine)
    with refused(naming="offloaded"):
        attach(new_model("llama").to("meta"), engine)


def test_a_model_can_be_pickled_after_attach(engine):
    model = new_model("llama")
    attach(model, engine).free()
    pickled = pickle.dumps(model)
    assert b"treedecode" not in pickled
    assert torch.equal(pickle.loads(pickled).generate(IDS, max_new_tokens=4), model.generate(IDS, max_new_tokens=4))
    assert_works(pickle.loads(pickled), engine)


def test_stop_strings(engine):
    tokenizer = new_tokenizer()
    model = new_model("llama", eos_token_id=95)
    with attach(model, engine) as cache:
        text = tokenizer.decode(assert_generates_as_stock(model, cache, IDS)[0, 31:33])
        assert assert_generates_as_stock(model, cache, IDS, stop_strings=[text], tokenizer=tokenizer).shape[1] == 33
