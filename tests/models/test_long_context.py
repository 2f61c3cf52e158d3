"""Hybrid, windowed, chunked, latent and key-sharing models give the logits of one stock pass over the whole text."""

import copy
import shutil

import pytest
import shrinking
import torch
from long_context import (
    FAMILIES,
    HYBRIDS,
    assert_answers_as_one_pass,
    assert_is_one_pass,
    model_of,
    new_model,
    one_pass,
)
from support import ROOT, refused, used_bytes
from tiny import fixture_model, prompt

import treedecode
from treedecode.api import marks
from treedecode.transformers import Document, attach, forward, mamba_scan, verify

pytestmark = pytest.mark.usefixtures("little_slack")
# These take every path between them.
KINDS = ["qwen3_5_text", "gemma3n_text", "llama4_text", "phi3", "gemma3_text", "kimi_linear"]


@pytest.fixture(scope="module")
def engine():
    with treedecode.Engine(device="cpu", cache_size="128MiB", threads=1) as engine:
        yield engine


def left_padded(*rows):
    longest = max(row.shape[1] for row in rows)
    ids = torch.cat([torch.nn.functional.pad(row, (longest - row.shape[1], 0)) for row in rows])
    return ids, (ids > 0).long()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prefill_in_chunks_and_further_questions(store, device, family, request):
    if "client" in request.node.name and family not in KINDS:
        pytest.skip("a client differs only in what the kinds cover")
    model, text = model_of(family, device), prompt(200, device=device)
    with Document(model, store, chunk_tokens=53) as document:
        asked = [torch.hstack([text, prompt(count, seed=count, device=device)]) for count in (3, 40, 4)]
        cached = [assert_answers_as_one_pass(model, document, ids) for ids in (*asked, asked[2], text[:, :30])]
        assert cached[0] == 0
        assert 100 < cached[1] <= 200
        assert cached[2] > 180
        assert cached[3] == 203


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_row_equals_that_row_alone_in_every_turn(engine, family):
    model, rows = model_of(family), [prompt(count, seed=count) for count in (70, 1, 38)]
    keywords = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    with attach(model, engine) as cache:
        ids, mask = left_padded(*rows)
        for turn in range(2):
            found = model.generate(ids, attention_mask=mask, past_key_values=cache, prefill_chunk_size=30, **keywords)
            mask = torch.hstack([mask, torch.ones_like(mask[:, :4])])
            for row, logits in enumerate(torch.stack(found.logits, dim=1)):
                assert_is_one_pass(model, found.sequences[row, mask[row].bool()][None], logits)
            more, more_mask = left_padded(*(prompt(count, seed=turn) for count in (2, 12, 5)))
            if not cache.traits.runs_by_rows:  # As in the stock model, padding between turns takes room in a window.
                more, more_mask = more[:, -2:], more_mask[:, -2:]
            ids, mask = torch.hstack([found.sequences, more]), torch.hstack([mask, more_mask])


@pytest.mark.parametrize("family", HYBRIDS)
def test_any_chunks_give_the_same_logits(engine, family):
    model, ids = model_of(family), prompt(40)
    with attach(model, engine) as cache, torch.no_grad():
        for edges in ([1, 2, 5, 6, 30], [3, 4, 20]):  # After the reset, a first chunk must not see the old state.
            found = [model(part, past_key_values=cache).logits[0] for part in ids.tensor_split(edges, dim=1)]
            torch.testing.assert_close(torch.cat(found), one_pass(model, ids), rtol=0, atol=1e-3)
            cache.reset()


@pytest.mark.parametrize("family", KINDS)
def test_crops_copies_beams_and_failed_calls(engine, family):
    model, ids = model_of(family), prompt(120)

    def goes_on(cache, stop):
        start = cache.get_seq_length()
        found = model(ids[:, start:stop], past_key_values=cache).logits[0]
        torch.testing.assert_close(found, one_pass(model, ids[:, :stop])[start:], rtol=0, atol=1e-3)

    def interrupt(*_):
        raise KeyboardInterrupt

    with attach(model, engine) as cache, torch.no_grad():
        for stop in (35, 90):
            goes_on(cache, stop)
        with copy.deepcopy(cache) as twin:
            goes_on(cache, 120)
            goes_on(twin, 100)
        for length in (60, 20):
            cache.crop(length - cache.get_seq_length())
            with model.model.layers[-1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
                goes_on(cache, 100)
            goes_on(cache, 110)
        for keywords in ({"num_beams": 2}, {}):
            keywords |= {"max_new_tokens": 4, "do_sample": False}
            found = model.generate(ids, past_key_values=cache, **keywords)
            assert torch.equal(found, model.generate(ids, **keywords))
    assert not any(used_bytes(engine))


@pytest.mark.parametrize("family", KINDS)
def test_a_padded_call_gives_its_loss_and_hidden_states(engine, family):
    model, rows = model_of(family), [prompt(50), prompt(9, seed=1)]
    ids, mask = left_padded(*rows)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    labels = ids.where(mask.cumsum(1) > 1, -100)
    with attach(model, engine) as cache, torch.no_grad():
        found = model(ids, **inputs, labels=labels, past_key_values=cache, output_hidden_states=True)
        alone = [model(row, labels=row, use_cache=False, output_hidden_states=True) for row in rows]
    torch.testing.assert_close(found.loss, (49 * alone[0].loss + 8 * alone[1].loss) / 57, rtol=0, atol=1e-3)
    expected = alone[1].hidden_states[-1][..., 0, :, :]
    torch.testing.assert_close(found.hidden_states[-1][..., 1, -9:, :], expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", KINDS)
def test_scores_and_verification(engine, family):
    model, ids = model_of(family), prompt(100)
    expected = one_pass(model, ids)[:-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
    with Document(model, engine, chunk_tokens=16) as document:
        for start in (1, 70, 20):
            torch.testing.assert_close(document.score(ids, start=start), expected[start - 1 :], rtol=0, atol=1e-3)
        logits = [document.logits for _ in document.generate(ids[:, :38], max_new_tokens=6, stop=[])]
        assert verify.logit_difference(document.cache, logits)[0] < 1e-3
        error, bound = verify.attention_error(document.cache)
        assert error < bound


def test_an_answer_that_crosses_the_switch_of_longrope(engine):
    model = model_of("phi3")
    with Document(model, engine, name="phi") as document:
        cached = [assert_answers_as_one_pass(model, document, prompt(60)[:, :n]) for n in (38, 40, 41, 60, 30, 60)]
    assert cached == [0, 38, 0, 41, 0, 0]
    with Document(model, engine, name="phi") as document:
        assert assert_answers_as_one_pass(model, document, prompt(60)) == 59
    engine.open("phi").free()


@pytest.mark.parametrize("family", ["gemma3_text", "llama4_text", "qwen3_5_text", "deepseek_v3"])
def test_memory_is_what_plan_says(engine, family):
    from treedecode.planning import prediction, profile, shape

    model = model_of(family)
    with Document(model, engine, chunk_tokens=500) as document:
        document.prefill(prompt(8000))
        used, seq = used_bytes(engine)[0], document.cache.sequences[0]
        assert len(marks.points(seq)) <= 5 + 8000 // document.cache.resuming._interval
    plan = prediction.Plan(shape.from_config(model.config), profile.load("bridges2-cpu"), 8000, "float32", 1)
    assert plan.geometry == seq._geometry
    whole = sum(layer.layout.blocks_for(125) for layer in seq._geometry.shapes) << 16
    assert used <= 1.25 * plan.cache_bytes
    assert used < 0.9 * whole or not seq.retain


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_trial_refuses_a_state_that_is_lost_or_kept_elsewhere(engine, monkeypatch, dtype):
    monkeypatch.setattr(mamba_scan, "go_on_from", lambda _: None)
    cause = "trial prompt in chunks" if dtype == torch.float32 else "state"
    # In transformers 5.17, RecurrentGemma reaches into the cache's layers, and so fails before the trial.
    for family, naming in (("jamba", cause), ("recurrent_gemma", f"{cause}|holds nothing")):
        with refused(naming=naming):
            attach(new_model(family).to(dtype), engine)
    assert not any(used_bytes(engine))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_trial_allows_for_the_rounding_of_bfloat16(engine, family):
    with attach(new_model(family).bfloat16(), engine) as cache:
        assert cache.sequences[0].dtype == "bfloat16"


def test_a_cache_without_room_for_marks_still_answers():
    model, ids = model_of("qwen3_5_text"), prompt(400)
    with treedecode.Engine(device="cpu", cache_size="256KiB") as engine, Document(model, engine) as document:
        assert [assert_answers_as_one_pass(model, document, ids) for _ in range(2)] == [0, 0]


def test_an_adapter_on_the_latent_projection(engine):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(model_of("deepseek_v3")), settings).eval()
    with Document(model, engine) as document:
        assert_answers_as_one_pass(model, document, prompt(30))
        assert document.cache.sequences[0].values_in_keys


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma3_text"])
def test_documents_of_the_first_release_go_on_in_their_own_form(tmp_path, family):
    """They have expanded keys, and whole windows."""
    shutil.copytree(ROOT / "tests" / "data" / "documents-expanded", tmp_path / "state")
    model, ids = fixture_model(family), torch.arange(5, 45)[None]
    with treedecode.Engine(device="cpu", cache_size="64MiB", state_dir=tmp_path / "state", restore=True) as engine:
        for _ in range(2):
            with Document(model, engine, name=family) as document:
                cached = [assert_answers_as_one_pass(model, document, ids[:, :count]) for count in (40, 20, 40)]
                assert cached == [39, 19, 20]
                assert (document.cache.geometry["values_in_keys"], document.cache.geometry["retain"]) == (False, None)


@pytest.mark.parametrize("family", KINDS)
def test_a_named_document_goes_on_from_its_marks_in_a_later_job(tmp_path, family):
    model, text, cached = model_of(family), prompt(300), []
    flags = {"device": "cpu", "cache_size": "64MiB", "state_dir": tmp_path, "restore": True}
    for count in (3, 4, 5):
        with treedecode.Engine(**flags) as engine, Document(model, engine, name="kept", chunk_tokens=64) as document:
            cached.append(assert_answers_as_one_pass(model, document, torch.hstack([text, prompt(count, seed=count)])))
    assert cached[0] == 0
    assert 200 < cached[1] <= cached[2] == 300


def test_a_named_document_without_room_for_its_state_is_refused():
    with treedecode.Engine(device="cpu", cache_size="576KiB") as engine:
        document = Document(model_of("qwen3_5_text"), engine, name="large", chunk_tokens=256)
        with refused(treedecode.CacheFull, naming="copies of the model's recurrent state"):
            document.prefill(prompt(900))


def test_a_window_that_cannot_fit_is_refused_before_the_prefill():
    model = shrinking.build(shrinking.tiny_config("mistral", sliding_window=4000))
    with (
        treedecode.Engine(device="cpu", cache_size="1MiB") as engine,
        Document(model, engine, chunk_tokens=64) as document,
    ):
        with refused(treedecode.CacheFull, naming="more tokens need"):
            document.prefill(prompt(5000))
        assert document.cache.length == 0


def test_windows_stay_whole_on_request_and_for_embeddings(engine):
    model, ids = model_of("gemma3_text"), prompt(100)
    with attach(model, engine, whole_windows=True) as whole, attach(model, engine) as cache, torch.no_grad():
        model(ids, past_key_values=whole)
        model(inputs_embeds=model.get_input_embeddings()(ids), past_key_values=cache)
        cache.crop(-80)
        torch.testing.assert_close(cache.sequences[0].read(0), whole.sequences[0].read(0, 0, 20))
        found = model(ids[:, 20:], past_key_values=cache).logits[0]
    torch.testing.assert_close(found, one_pass(model, ids)[20:], rtol=0, atol=1e-3)


def test_inference_mode_may_come_and_go(engine):
    model = new_model("qwen3_5_text")
    with Document(model, engine) as document:
        for mode in (True, False, True):
            with torch.inference_mode(mode):
                ids = torch.hstack([torch.tensor(document.cache.tokens), prompt(9)])
                assert assert_answers_as_one_pass(model, document, ids) == ids.shape[1] - 9


def test_longrope_bounds_its_logits_and_drafts_no_token_across_the_switch(engine, monkeypatch):
    model, ids, rows = model_of("phi3"), prompt(60), []
    expected = one_pass(model, ids)[:-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
    monkeypatch.setattr(forward, "SCORED_LOGITS", 9 * 96)
    with Document(model, engine) as document:
        with model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1])):
            torch.testing.assert_close(document.score(ids, start=5), expected[4:], rtol=0, atol=1e-3)
        assert max(rows) == 10
        with refused(naming="prompt_lookup_num_tokens would draft across 40"):
            model.generate(ids[:, :35], past_key_values=document.cache, prompt_lookup_num_tokens=4, max_new_tokens=9)


@pytest.mark.gpu
@pytest.mark.parametrize("family", [each for each in FAMILIES if each not in ("gemma3n_text", "llama4_text", "phi3")])
def test_it_decodes_in_a_graph(family, caplog):
    model = model_of(family, "cuda")
    with treedecode.Engine(device="cuda", cache_size="64MiB") as engine, Document(model, engine) as document:
        with caplog.at_level("INFO", "treedecode"):
            assert_answers_as_one_pass(model, document, prompt(100, device="cuda"))
        assert "decoding in a CUDA graph" in caplog.text
