"""Named documents: what is computed again, and what is refused."""

import numpy as np
import pytest
import torch
from support import refused
from tiny import model_of, new_model, prompt

import treedecode
from treedecode.cli.progress import seconds_left
from treedecode.transformers import Document, prefix_hashes
from treedecode.transformers.sampling import Sampler

TEXT = prompt(600)[0].tolist()


@pytest.fixture
def engine():
    with treedecode.Engine(device="cpu", cache_size="64MiB") as engine:
        yield engine


def reused(store, tokens, model=None, **keywords):
    """Asks in a new `Document`, checks the answer, and returns how many tokens were found cached."""
    model, seen = model or model_of("llama"), []
    with Document(model, store, **{"name": "text", "chunk_tokens": 100} | keywords) as document:
        answer = list(document.generate(tokens, max_new_tokens=4, progress=lambda cached, _: seen.append(cached)))
    assert answer == model.generate(torch.tensor([tokens]), max_new_tokens=4)[0, -4:].tolist()
    return seen[0]


def test_a_second_question_also_after_a_restart_on_other_ranks(tmp_path):
    flags = {"device": "cpu", "cache_size": "64MiB", "state_dir": tmp_path, "restore": True}
    with treedecode.spawn(3, **flags) as store:
        assert [reused(store, TEXT + question) for question in ([5, 6, 7], [5, 8], [5, 8])] == [0, 601, 601]
        assert (store.names(), store.stats()["sequences"]) == (["text"], 1)
    with treedecode.spawn(2, **flags) as store:
        assert reused(store, [*TEXT, 9]) == 600


def test_an_edit_early_in_a_long_document(engine, monkeypatch):
    monkeypatch.setattr(prefix_hashes, "LISTED_TOKENS", 50)
    edited = [*TEXT[:200], 1, *TEXT[201:]]
    assert [reused(engine, tokens) for tokens in (TEXT, [*TEXT[:580], 1], edited, edited[:150])] == [0, 580, 192, 128]


def test_an_interrupted_prefill_goes_on(engine):
    def interrupt(cached, total):
        if cached > 250:
            raise KeyboardInterrupt

    with (
        Document(model_of("llama"), engine, name="text", chunk_tokens=100) as document,
        pytest.raises(KeyboardInterrupt),
    ):
        document.generate(TEXT, progress=interrupt)
    assert reused(engine, TEXT) == 300


def test_two_askers_share_a_name(engine):
    model, other = model_of("llama"), TEXT[::-1]
    with Document(model, engine, name="text") as document:
        answer = document.generate(TEXT, max_new_tokens=4)
        assert reused(engine, other) == 0
        assert list(answer) == model.generate(torch.tensor([TEXT]), max_new_tokens=4)[0, -4:].tolist()
        overtaken = document.generate(TEXT)
        document.generate(other)
        with refused(naming="another prompt"):
            list(overtaken)


def test_another_model_or_dtype_is_refused(engine):
    reused(engine, TEXT)
    engine.create(kv_heads=1, head_dim=8, dtype="float32", name="plain")
    for cause, keywords in [
        ("other weights", {"model": new_model("llama", seed=1)}),
        ("rms_norm_eps", {"model": new_model("llama", rms_norm_eps=0.1)}),
        ("dtype float32, not bfloat16", {"model": new_model("llama").bfloat16()}),
        ("cache dtype float32, not int8", {"cache_dtype": "int8"}),
        ("not a document", {"name": "plain"}),
    ]:
        with refused(naming=cause):
            reused(engine, TEXT, **keywords)
    assert reused(engine, TEXT, new_model("llama")) == 599


def test_what_does_not_fit_is_refused_before_any_work():
    long = prompt(6000)[0].tolist()
    with treedecode.Engine(device="cpu", cache_size="2MiB") as engine:
        reused(engine, long[:2500])
        with refused(treedecode.CacheFull, naming="6004 more tokens need"):
            reused(engine, long[::-1])
        with refused(naming="position limit of 8192"):
            reused(engine, long * 2)
        assert reused(engine, long[:2500]) == 2499
        assert reused(engine, long[2500:5000]) == 0  # fits only in place of the other


@pytest.mark.parametrize("stop", [["."], ".", 5, [1.5], [[3]]])
def test_stop_takes_only_token_ids(engine, stop):
    with Document(model_of("llama"), engine) as document:
        with refused(naming="stop must be a list of token ids"):
            document.generate(TEXT[:9], stop=stop)
        answer = list(document.generate(TEXT[:9], max_new_tokens=5))
        assert list(document.generate(TEXT[:9], stop=torch.tensor(answer[:1]))) == answer[:1]


@pytest.mark.parametrize(
    ("rope", "limit"),
    [
        ({"rope_type": "default"}, 128),
        ({"rope_type": "linear", "factor": 4.0}, 512),
        ({"rope_type": "yarn", "factor": 4.0}, 512),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, 128),
        (
            {
                "rope_type": "llama3",
                "factor": 32.0,
                "original_max_position_embeddings": 64,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
            },
            128,
        ),
    ],
)
def test_the_position_limit_of_scaled_rope(engine, rope, limit):
    model = new_model("llama", max_position_embeddings=128, rope_parameters=rope | {"rope_theta": 1e4})
    reused(engine, TEXT[: limit - 4], model)
    with refused(naming=f"limit of {limit}.*--max-model-len"):
        reused(engine, TEXT[: limit - 3], model)
    reused(engine, TEXT[: limit + 50], model, max_model_len=600)
    with refused(naming="limit of 50"):
        reused(engine, TEXT[:60], model, max_model_len=50)


def test_learned_positions_cannot_be_stretched(engine):
    with refused(naming="8192 positions"):
        reused(engine, TEXT, model_of("gpt2"), max_model_len=9000)


def test_sampling():
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()
    for keywords, expected in [
        ({}, [1, 0, 0, 0]),
        ({"temperature": 1, "seed": 0}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5, "top_k": 2, "seed": 0}, [25 / 34, 9 / 34, 0, 0]),
        ({"top_p": 0.7, "seed": 0}, [5 / 8, 3 / 8, 0, 0]),
    ]:
        sampler = Sampler(**keywords)
        shares = np.bincount([sampler.choose(logits) for _ in range(2000)], minlength=4) / 2000
        np.testing.assert_allclose(shares, expected, atol=0.03)
    for keywords in ({"seed": 1}, {"temperature": 0, "top_k": 3}, {"temperature": -1}, {"top_p": 1.5}):
        with refused(naming=list(keywords)[-1]):
            Sampler(**keywords)


def test_the_eta_knows_that_later_tokens_cost_more():
    def clock(tokens):
        return 1e-4 * tokens + 1e-9 * tokens**2 + 30 * (tokens > 0)

    samples = [(tokens, clock(tokens)) for tokens in range(0, 50_000, 4096)]
    assert seconds_left(samples, 10**6) == pytest.approx(clock(10**6) - samples[-1][1])
    assert seconds_left(samples[:2], 10**6) is None
