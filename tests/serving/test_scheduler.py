"""The ranks' side of the model server, driven step by step in this process."""

import functools
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from models.tiny import VOCABULARY, new_model
from stepping import GREEDY, WIDE, Ranks, text
from support import DEVICES, used_bytes

import treedecode
from treedecode.engine.engine import rank_of
from treedecode.serving import saved_prefixes
from treedecode.serving.saved_prefixes import SavedPrefixes
from treedecode.transformers.batching.generation import Generation
from treedecode.transformers.batching.messages import Cancel, Failed, Generate, Prefilled, Sampling, Scored, Token
from treedecode.transformers.batching.packing import can_pack
from treedecode.transformers.batching.runner import Runner
from treedecode.transformers.batching.sampling import Sampler


@functools.cache
def stock(family="llama", seed=0):
    return new_model(family, seed, **WIDE if family == "llama" else {})


def greedy(tokens, count, family="llama", **keywords):
    ids = torch.tensor([tokens])
    return stock(family).generate(ids, max_new_tokens=count, **keywords)[0, len(tokens) :].tolist()


@pytest.fixture(scope="module", params=[*DEVICES, "cpu, running ahead as GPUs do"])
def shared(request):
    device, _, ahead = request.param.partition(",")
    with treedecode.Engine(device=device, cache_size="8MiB", threads=1) as engine:
        ranks = Ranks(engine)
        ranks.runner.runs_ahead |= bool(ahead)
        yield ranks


@pytest.fixture
def ranks(shared):
    """Its cache holds about 1,900 tokens."""
    yield shared
    shared.forget()
    assert not any(used_bytes(shared.engine))
    assert shared.engine.stats()["sequences"] == 1


def test_a_batch_answers_as_the_stock_model_does(ranks):
    prompts = [text(length, length) for length in (1, 2, 17, 64, 65, 130, *range(20, 26))]
    orders = [ranks.order(each, 3 + index) for index, each in enumerate(prompts)]
    assert ranks.run(*orders) == [greedy(each, 3 + index) for index, each in enumerate(prompts)]
    assert [event.finish_reason for event in ranks.of(orders[0], Token)] == [None, None, "length"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "deepseek_v3"])
def test_other_families(device, family):
    with treedecode.Engine(device=device, cache_size="8MiB", threads=1) as engine:
        ranks, prompts = Ranks(engine, family, most_running=3), [text(length, length) for length in (5, 30, 70, 9)]
        assert ranks.run(*map(ranks.order, prompts)) == [greedy(each, 6, family) for each in prompts]


def test_requests_that_arrive_together_prefill_their_document_once(ranks):
    prompts = [text(500) + [2 + index] * 5 for index in range(10)]
    orders = [ranks.order(each, 2) for each in prompts]
    assert ranks.run(*orders) == [greedy(each, 2) for each in prompts]
    assert list(map(ranks.cached, orders)) == [0] + [500] * 9


def test_short_prompts_are_prefilled_in_one_call(ranks, monkeypatch):
    ranks.run(ranks.order(text(300), 1))
    prompts, sizes, together = (
        [text(300) + text(3 + index, index + 1) for index in range(6)],
        [],
        Runner.prefill_together,
    )
    monkeypatch.setattr(Runner, "prefill_together", lambda *given: (sizes.append(len(given[1])), together(*given))[1])
    monkeypatch.setattr(ranks.steps._pace, "budget", lambda _: 1e30)
    assert ranks.run(*map(ranks.order, prompts)) == [greedy(each, 6) for each in prompts]
    assert sizes == [6]


def test_a_model_that_mixes_neighbouring_tokens_is_not_packed():
    model = new_model("llama")
    model.model.layers[0].input_layernorm.register_forward_hook(lambda _, __, x: x.cumsum(dim=1))
    with treedecode.Engine(device="cpu", cache_size="8MiB") as engine:
        cache = treedecode.transformers.attach(new_model("llama"), engine)
        assert can_pack(cache)
        cache.model = model
        assert not can_pack(cache)


def test_a_conversation_reuses_the_answer_and_a_salt_keeps_users_apart(ranks):
    (answer,) = ranks.run(ranks.order(text(100)))
    later = text(100) + answer + text(9, 1)
    orders = ranks.order(later), ranks.order(later, salt="other"), ranks.order(later, salt="other")
    assert ranks.run(*orders) == [greedy(later, 6)] * 3
    assert list(map(ranks.cached, orders)) == [105, 0, 114]


def test_a_short_prompt_and_running_answers_do_not_wait_for_a_long_prefill(ranks):
    running, long, short = ranks.order(text(3), 40), ranks.order(text(1400, 1)), ranks.order(text(9, 2), 1)
    ranks.step(running)
    ranks.step(long)
    ranks.step(short)
    for _ in range(2):
        ranks.step()
    assert (len(ranks.tokens(running)), len(ranks.tokens(short)), ranks.of(long, Prefilled)) == (4, 1, [])
    ranks.run()


def test_a_cancelled_prefill_stays_cached(ranks):
    first, retry = ranks.order(text(1000)), ranks.order(text(1000))
    ranks.step(first)
    done = ranks.scheduler.running[0].cached
    ranks.step(Cancel(first.id))
    assert not ranks.scheduler.running
    assert ranks.run(retry) == [greedy(text(1000), 6)]
    assert 0 < done == ranks.cached(retry)


def test_pauses_and_evictions_change_no_answer(ranks):
    def order(index):
        sampling = Sampling(seed=index, top_k=40, frequency_penalty=0.5, repetition_penalty=1.2)
        return ranks.order(text(20 + 90 * (index % 3), index), 170, sampling if index % 2 else GREEDY)

    before, together = ranks.scheduler.pauses, ranks.run(*map(order, range(10)))
    assert ranks.scheduler.pauses > before
    assert all(len(answer) == 170 for answer in together)
    for index in (8, 9):  # The latest are the ones that pause.
        ranks.forget()
        assert ranks.run(order(index)) == [together[index]]


def test_the_longest_request_fits_whatever_is_cached(ranks):
    most = ranks.memory.capacity_tokens
    ranks.run(ranks.order(text(most // 2)), ranks.order(text(300, 1)))
    longest, after = ranks.order(text(100) + text(most - 103, 2), 3), ranks.order(text(200, 3), 3)
    assert list(map(len, ranks.run(longest, after))) == [3, 3]


def test_the_least_recently_used_prefix_goes_first(ranks):
    for seed in (1, 2, 1, 3):
        ranks.run(ranks.order(text(800, seed), 1))
    assert ranks.memory.index.shared("", np.array(text(800, 1))) == 800
    assert 0 < ranks.memory.index.shared("", np.array(text(800, 2))) < 800


def test_a_cache_that_other_clients_have_filled_fails_the_request_alone(ranks):
    other, order = ranks.runner.cache.new_sequence(), ranks.order(text(500))
    other.reserve(ranks.memory.capacity_tokens)
    ranks.run(order)
    other.free()
    assert "other clients" in ranks.of(order, Failed)[0].message
    assert ranks.run(ranks.order(text(500))) == [greedy(text(500), 6)]


def test_log_probabilities_are_computed_again_after_a_prefix_hit(ranks):
    tokens, hot = text(150), Sampling(temperature=2, logit_bias={5: 3.0})
    ranks.run(ranks.order(tokens))
    order, silent = (
        ranks.order(tokens, 4, hot, logprobs=3, prompt_logprobs=3),
        ranks.order(tokens, 0, prompt_logprobs=0),
    )
    tokens += ranks.run(order, silent)[0]
    with torch.no_grad():
        expected = stock()(torch.tensor([tokens[:-1]])).logits[0].log_softmax(1)
    found = [each for event in ranks.of(order, Scored) for each in event.logprobs]
    found += [event.logprobs for event in ranks.of(order, Token)]
    assert [each.logprob for each in found] == pytest.approx(expected[range(153), tokens[1:]].tolist(), abs=1e-3)
    assert [each.top_ids for each in found] == expected.topk(3).indices.tolist()
    assert (sum(len(event.logprobs) for event in ranks.of(silent, Scored)), ranks.tokens(silent)) == (149, [])


def test_choices_share_the_prompt_and_draw_their_own_tokens(ranks):
    order = ranks.order(text(900), 8, Sampling(seed=1), choices=20)
    ranks.step(order)
    ranks.run()
    assert len({tuple(ranks.tokens(order, choice)) for choice in range(20)}) == 20
    assert (ranks.cached(order), len(ranks.of(order, Token))) == (0, 160)


def test_stops_and_penalties(ranks):
    tokens, plain = text(30), greedy(text(30), 12)
    orders = [
        ranks.order(tokens, 12, stop_ids=[plain[3]]),
        ranks.order(tokens, 12, stop_ids=[plain[0]], min_tokens=5),
        ranks.order(tokens, 12, Sampling(temperature=0, repetition_penalty=1.8)),
        ranks.order(tokens, 4, Sampling(temperature=1e-300, logit_bias={7: 100, 8: 50}, frequency_penalty=40)),
        ranks.order(tokens, 3, Sampling(temperature=0, logit_bias={7: 100, 8: 50}, presence_penalty=70)),
        ranks.order(tokens, 4, Sampling(), stop_ids=list(range(VOCABULARY)), min_tokens=1),
    ]
    assert ranks.run(*orders) == [
        plain[: plain.index(plain[3]) + 1],
        greedy(tokens, 12, eos_token_id=plain[0], min_new_tokens=5),
        greedy(tokens, 12, repetition_penalty=1.8),
        [7, 7, 8, 7],
        [7, 8, 7],
        [],
    ]
    assert "allows no token" in ranks.of(orders[-1], Failed)[0].message


FILTERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize("device", DEVICES)
def test_each_row_draws_from_its_own_distribution(device):
    kinds = [{}, {"top_k": 3}, {"top_p": 0.6}, {"temperature": 2.0, "top_k": 8, "top_p": 0.7}, {"min_p": 0.2}]
    logits, draws = torch.randn(1, 12, generator=torch.Generator().manual_seed(0)), 2000
    orders = [Generate(0, b"", 1, Sampling(**kind)) for kind in kinds]
    batch = [Generation(order, (0, choice), np.zeros(1, np.int32)) for order in orders for choice in range(draws)]
    sampler = Sampler(None)
    sampler.start(batch, logits.expand(len(batch), -1).to(device))
    for kind, tokens in zip(kinds, np.reshape(sampler.finish()[0], (-1, draws)), strict=True):
        scores = functools.reduce(lambda x, name, kind=kind: FILTERS[name](kind[name])(None, x), kind, logits)
        expected, found = scores[0].softmax(0).numpy(), np.bincount(tokens, minlength=12) / draws
        assert np.array_equal(found > 0, expected > 0)
        assert found == pytest.approx(expected, abs=0.035)


def test_logits_that_are_not_finite_fail_only_their_request(ranks):
    weights = ranks.runner.model.get_input_embeddings().weight.data
    kept, weights[1] = weights[1].clone(), torch.nan
    orders = ranks.order([*text(80), 1, 5]), ranks.order([*text(9), 1]), ranks.order(text(70))
    answers, weights[1] = ranks.run(*orders), kept
    assert answers == [[], [], greedy(text(70), 6)]
    assert all("not finite" in ranks.of(order, Failed)[0].message for order in orders[:2])


def test_a_checkpoint_keeps_the_prefixes_for_the_same_weights_only(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(saved_prefixes, "LINK_TOKENS", 256)
    flags = {"device": "cpu", "cache_size": "8MiB", "threads": 1, "state_dir": tmp_path, "restore": True}
    prompts, cached = [text(700) + text(20, seed) for seed in range(1, 6)], []
    for changes in ({}, {"seed": 1}, {"cache_dtype": "float16"}, {}):
        with treedecode.Engine(**flags) as engine:
            ranks = Ranks(engine, **changes)
            orders = [ranks.order(each[: 10 if changes else None], salt="mine") for each in prompts]
            answers = ranks.run(*orders)
            assert changes or answers == [greedy(each, 6) for each in prompts]
            cached.append(ranks.cached(orders[0]))
            ranks.step(saving=True)  # Closing the engine writes the checkpoint.
    assert cached == [0, 0, 0, 719]
    assert re.search("not reused.*other weights", caplog.text)


def test_requests_wait_for_a_checkpoint_that_holds_their_room(tmp_path):
    with treedecode.Engine(device="cpu", cache_size="8MiB", threads=1, state_dir=tmp_path) as engine:
        ranks = Ranks(engine)
        ranks.run(ranks.order(text(1500), 1))
        ranks.step(saving=True)
        ranks.step(order := ranks.order(text(1000, 1)))
        assert (ranks.step(), ranks.events[order.id]) == (False, [])
        ranks.step(saving=False)
        ranks.run()
        assert (ranks.tokens(order), engine.names()) == (greedy(text(1000, 1), 6), [])


def test_answers_go_on_while_a_checkpoint_of_a_full_cache_is_written(tmp_path):
    with treedecode.Engine(device="cpu", cache_size="8MiB", threads=1, state_dir=tmp_path) as engine:
        ranks = Ranks(engine)
        ranks.run(ranks.order(text(1500), 1))
        ranks.step(*(orders := [ranks.order(text(9, seed), 100) for seed in range(1, 4)]))
        ranks.step()
        ranks.step(saving=True)
        ranks.run()
        assert [len(ranks.tokens(order)) for order in orders] == [100] * 3
        ranks.step(saving=False)


def test_a_smaller_cache_restores_the_most_recent_prefixes(tmp_path):
    def reused(size, prompts):
        shutil.copytree(tmp_path / "full", folder := tmp_path / size)
        with treedecode.Engine(device="cpu", cache_size=size, threads=1, state_dir=folder) as engine:
            ranks, core = Ranks(engine), rank_of(engine)
            worth_of = functools.partial(saved_prefixes.worth_of, cache=ranks.runner.cache)
            core.run_transfer(core.storage.claim_checkpoints(True, None, worth_of))
            SavedPrefixes(ranks.runner.cache, ranks.memory).restore()
            found = [ranks.memory.index.shared("", np.array(each)) for each in prompts]
            assert ranks.run(ranks.order(prompts[-1][:300])) == [greedy(prompts[-1][:300], 6)]
        return found

    prompts = [text(500, 1), text(600) + text(150, 2), text(600) + text(100, 3), text(600) + text(20, 4)]
    with treedecode.Engine(device="cpu", cache_size="8MiB", threads=1, state_dir=tmp_path / "full") as engine:
        ranks = Ranks(engine)
        for each in prompts:
            ranks.run(ranks.order(each, 1))
        ranks.step(saving=True)
    assert reused("8MiB", prompts) == [500, 750, 700, 620]
    assert reused("4MiB", prompts) == [0, 600, 700, 620]
    assert reused("2MiB", prompts) == [0, 512, 512, 512]
