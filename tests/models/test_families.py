"""`attach` and `generate` give what stock eager attention gives."""

import copy

import pytest
import torch
from tiny import FAMILIES, assert_generates_as_stock, model_of, prompt

import treedecode


@pytest.fixture(params=FAMILIES)
def model(request, device):
    return model_of(request.param, device)


@pytest.fixture
def cache(model, store):
    with treedecode.transformers.attach(model, store) as cache:
        yield cache


def padded(device, *lengths):
    ids = prompt(max(lengths), len(lengths), seed=len(lengths), device=device)
    mask = torch.arange(max(lengths), 0, -1, device=device) <= torch.tensor(lengths, device=device)[:, None]
    return ids * mask, mask.long()


def test_greedy_and_sampled(model, cache, device):
    ids = prompt(200, device=device)
    assert_generates_as_stock(model, cache, ids, prefill_chunk_size=70)
    assert_generates_as_stock(model, cache, ids, do_sample=True, top_k=20, num_return_sequences=2)
    assert_generates_as_stock(model, cache, ids[:, :1])


def test_padded_batches_and_their_next_turn(model, cache, device):
    ids, mask = padded(device, 70, 1, 33)
    answered = assert_generates_as_stock(model, cache, ids, attention_mask=mask, prefill_chunk_size=40)
    more, more_mask = padded(device, 2, 12, 5, 1)
    mask = torch.hstack([mask, torch.ones_like(answered[:, 70:]), more_mask[:3]])
    assert_generates_as_stock(model, cache, torch.hstack([answered, more[:3]]), attention_mask=mask)


def test_beams_on_a_cold_and_a_warm_cache(model, cache, device):
    assert_generates_as_stock(model, cache, prompt(70, device=device), num_beams=3)
    ids, mask = padded(device, 70, 30)
    assert_generates_as_stock(model, cache, ids, attention_mask=mask, num_beams=2, num_return_sequences=2)
    assert_generates_as_stock(model, cache, ids[:1, :60], num_beams=2, do_sample=True)


def test_prompt_lookup_on_a_cold_and_a_warm_cache(model, cache, device):
    ids = prompt(40, device=device).repeat(1, 2)
    answered = assert_generates_as_stock(model, cache, ids, prompt_lookup_num_tokens=4, max_new_tokens=10)
    assert_generates_as_stock(model, cache, torch.hstack([answered, ids[:, :7]]), prompt_lookup_num_tokens=4)


def test_further_turns_compute_only_what_is_new(model, cache, device):
    ids, question = prompt(100, device=device), prompt(5, seed=1, device=device)
    answered = assert_generates_as_stock(model, cache, ids)
    seen = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[1])):
        model.generate(torch.hstack([answered, question]), past_key_values=cache, max_new_tokens=1)
    assert sum(seen) == 6
    with copy.deepcopy(cache) as twin:
        assert_generates_as_stock(model, twin, torch.hstack([ids[:, :50], question]))
    assert cache.get_seq_length() == 111
    assert_generates_as_stock(model, cache, torch.hstack([answered, question]))


def test_the_decode_loop(model, store, device):
    ids = prompt(150, device=device)
    with treedecode.transformers.Document(model, store, chunk_tokens=64) as document:
        for asked in (ids, ids[:, :100], ids):
            expected = model.generate(asked, max_new_tokens=8, return_dict_in_generate=True, output_logits=True)
            steps = [(token, document.logits.clone()) for token in document.generate(asked, max_new_tokens=8)]
            assert [token for token, _ in steps] == expected.sequences[0, -8:].tolist()
            torch.testing.assert_close([logits for _, logits in steps], list(expected.logits), rtol=0, atol=1e-3)
