"""The scheduler with models that can go on only from marks, or whose rows cannot all share a batch."""

import numpy as np
import pytest
import torch
from models.long_context import FAMILIES, logits_for, model_of
from stepping import Ranks, text
from support import DEVICES, used_bytes

import treedecode
from treedecode.engine.engine import rank_of
from treedecode.serving.saved_prefixes import SavedPrefixes
from treedecode.transformers.batching.messages import Failed, Token
from treedecode.transformers.room import CacheRoom

pytestmark = pytest.mark.usefixtures("little_slack")
KINDS = ["qwen3_5_text", "gemma3_text", "phi3"]


def assert_right(ranks, *orders):
    """Each token's log-probability is that of one stock pass over all before it."""
    model = ranks.runner.model
    for order in orders:
        assert not ranks.of(order, Failed)
        for choice in range(order.choices):
            events = [event for event in ranks.of(order, Token) if event.choice == choice]
            ids = torch.tensor(
                [[*memoryview(order.prompt).cast("i"), *ranks.tokens(order, choice)]], device=model.device
            )
            assert len(events) == order.max_tokens
            places = -1, -2, 1 - len(events), -len(events)
            for place, logits in zip(places, logits_for(model, ids, places), strict=True):
                expected = logits.log_softmax(0)[ids[0, place]].item()
                assert events[place].logprobs.logprob == pytest.approx(expected, abs=1e-3)


def ask(ranks, prompts, count=5, **fields):
    orders = [ranks.order(each, count + index, logprobs=0, **fields) for index, each in enumerate(prompts)]
    ranks.run(*orders)
    assert_right(ranks, *orders)
    return list(map(ranks.cached, orders))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_and_questions_on_a_cached_document(device, family):
    with treedecode.Engine(device=device, cache_size="64MiB", threads=1) as engine:
        ranks = Ranks(engine, most_running=4, model=model_of(family, engine.device))
        assert ask(ranks, [text(length, length) for length in (70, 1, 37, 41, 2)]) == [0] * 5
        assert ask(ranks, [text(300, 9) + [2 + index] * 5 for index in range(3)]) == [0, 300, 300]
        assert ask(ranks, [text(300, 9) + text(30, 7)], choices=2) == [300]
        ranks.forget()
        assert not any(used_bytes(engine))


@pytest.mark.parametrize("family", KINDS)
def test_a_later_question_and_a_later_turn(family):
    with treedecode.Engine(device="cpu", cache_size="64MiB", threads=1) as engine:
        ranks = Ranks(engine, model=model_of(family))
        (answer,) = ranks.run(ranks.order(text(400) + text(20, 1), 30))
        assert ask(ranks, [text(400) + text(20, 1) + answer + text(9, 2)]) == [449]
        ask(ranks, [text(400) + text(20, 3)])
        assert ask(ranks, [text(400) + text(20, 4)]) == [400]
        ask(ranks, [text(30), text(100)])


@pytest.mark.parametrize(("family", "blocks"), [("qwen3_5_text", 12), ("gemma3_text", 20), ("phi3", 20)])
def test_pauses_and_evictions_change_no_answer(family, blocks):
    with treedecode.Engine(device="cpu", cache_size=blocks << 16, threads=1) as engine:
        ranks = Ranks(engine, model=model_of(family))
        ask(ranks, [text(80) + text(60 + seed, seed) for seed in range(1, 6)], count=130)
        assert ranks.scheduler.pauses
        ask(ranks, [text(ranks.memory.capacity_tokens - 5, 9)])
        ranks.forget()
        assert not any(used_bytes(engine))


@pytest.mark.parametrize("family", KINDS)
def test_a_restored_prefix_answers_as_a_cold_one(tmp_path, family):
    cached = []
    for seeds in ((1, 2), (3,)):
        with treedecode.Engine(device="cpu", cache_size="64MiB", state_dir=tmp_path, restore=True) as engine:
            ranks = Ranks(engine, model=model_of(family))
            cached += ask(ranks, [text(300) + text(20, seed) for seed in seeds])
            ranks.step(saving=True)
    assert cached == [0, 300, 300]


@pytest.mark.parametrize("family", ["glm4", "qwen3_5_text"])
def test_a_full_cache_is_restored_into_one_of_its_size(tmp_path, family):
    flags, model = {"device": "cpu", "cache_size": "1MiB", "state_dir": tmp_path}, model_of(family)
    with treedecode.Engine(**flags) as engine:
        ranks = Ranks(engine, model=model)
        ask(ranks, [text(500, seed) for seed in range(1, 5)])
        filler = engine.create(kv_heads=1, head_dim=128, dtype="float32", name="filler")
        filler.append(*np.zeros((2, CacheRoom(ranks.runner.cache).free_bytes() >> 10, 1, 128), np.float32))
        ranks.step(saving=True)
    with treedecode.Engine(**flags) as engine:
        ranks, core = Ranks(engine, model=model), rank_of(engine)
        core.run_transfer(core.storage.claim_checkpoints(True))
        assert not CacheRoom(ranks.runner.cache).free_bytes()
        SavedPrefixes(ranks.runner.cache, ranks.memory).restore()
        assert ranks.memory.index.shared("", np.array(text(500, 4))) > 300
