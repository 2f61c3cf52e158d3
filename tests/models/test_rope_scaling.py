"""Turning on YaRN as model cards describe it."""

import json

import pytest
import transformers
from asking import save_chat_model
from forking import forked_command
from long_context import assert_answers_as_one_pass
from shrinking import tiny_config
from support import refused
from tiny import new_model, prompt

import treedecode
from treedecode.settings import ServiceSettings
from treedecode.transformers import Document, load
from treedecode.transformers.position_limit import position_limit
from treedecode.transformers.rope_scaling import scale_rope

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("scaling", [YARN, {"type": "yarn", "factor": 4}])
def test_a_scaled_model_is_the_one_whose_config_says_so(tmp_path, scaling):
    sizes = {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    new_model("qwen3", **sizes).save_pretrained(tmp_path)
    stock = new_model("qwen3", **sizes | {"rope_parameters": YARN | {"rope_theta": 500.0}})
    with treedecode.Engine(device="cpu", cache_size="8MiB") as engine:
        model = load(tmp_path, engine, rope_scaling=scaling)
        with Document(model, engine) as document:
            assert_answers_as_one_pass(stock, document, prompt(200))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_wrapper_keeps_its_other_settings(family):
    config = tiny_config(family)
    before = json.loads(json.dumps(config.text_config.rope_parameters))
    scale_rope(config, {"rope_type": "yarn", "factor": 4})
    (full, after) = before.get("full_attention", before), config.text_config.rope_parameters
    full.update(rope_type="yarn", factor=4, original_max_position_embeddings=8192)
    assert (after, position_limit(config)) == (before, 4 * 8192)


@pytest.mark.parametrize(
    ("scaling", "cause"),
    [
        ({"rope_type": "yarn"}, "needs factor"),
        ({"factor": 4}, "factor"),
        (YARN | {"factor": "4"}, "cannot be '4'"),
        (YARN | {"facter": 2}, "facter"),
        ({"rope_type": "dynamic", "factor": 2}, "rope_type"),
        ([], "must be a map"),
    ],
)
def test_a_scaling_that_would_be_ignored_is_refused(scaling, cause):
    with refused(naming=cause):
        scale_rope(transformers.LlamaConfig(), scaling)


def test_refusals_of_a_model_without_rope_and_of_text_that_is_no_map():
    with refused(naming="gpt2 has none"):
        scale_rope(transformers.GPT2Config(), YARN)
    for family, cause in [("granitemoehybrid", "has none"), ("gemma4_text", "type proportional")]:
        with refused(naming=cause):
            scale_rope(tiny_config(family), YARN)
    for text in ("yarn", "[]", "null"):
        with refused(naming="JSON object"):
            ServiceSettings.parse({"model": "any", "rope_scaling": text})


def test_a_stored_document_remembers_its_scaling(tmp_path):
    save_chat_model(tmp_path / "model")
    (tmp_path / "book.txt").write_text("word " * 50)
    stored = ["generate", "--name=book", "--state-dir=state", "--device=cpu"]
    making = ["--model=model", "--context=book.txt", "--rope-scaling", json.dumps(YARN)]
    forked_command(*stored, *making, cwd=tmp_path)
    forked_command(*stored, "--prompt=Who?", "--max-new-tokens=2", "--output=out.jsonl", cwd=tmp_path)
    assert json.loads((tmp_path / "out.jsonl").read_text())["cached_tokens"] > 240
