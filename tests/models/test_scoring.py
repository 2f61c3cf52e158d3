"""`Document.score` gives the stock model's log-probabilities, on one rank and through a client."""

import sys

import torch
from support import refused, run
from tiny import VOCABULARY, model_of, new_model, prompt

import treedecode
from treedecode.transformers import Document, forward

TEXT = prompt(150)[0].tolist()


def computed_tokens(scorer, tokens, start):
    """Checks the scores, and returns how many tokens each call of the model took."""
    model, counts = scorer.cache.model, []
    ids = torch.tensor([tokens], device=model.device)
    with torch.no_grad():
        expected = model(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[start - 1 :, 0]
    with model.get_input_embeddings().register_forward_hook(lambda _, given, __: counts.append(given[0].shape[1])):
        torch.testing.assert_close(scorer.score(tokens, start=start), expected, rtol=0, atol=1e-3)
    return counts


def test_a_client_of_models_does_not_load_mpi():
    run([sys.executable, "-c", "import sys, treedecode.transformers; assert 'mpi4py.MPI' not in sys.modules"])


def test_only_what_is_not_cached_is_computed(store, device):
    with Document(model_of("gemma2", device), store, chunk_tokens=64) as scorer:
        assert computed_tokens(scorer, TEXT, 1) == [64, 64, 21]
        assert computed_tokens(scorer, [*TEXT[:100], 5, 6, 7], 100) == [3]
        assert computed_tokens(scorer, TEXT, 140) == [39, 10]
        assert computed_tokens(scorer, TEXT, 150) == []
        assert computed_tokens(scorer, TEXT[:1], 1) == []


def test_scoring_and_generating_share_a_named_cache(store, device):
    model, cached = model_of("llama", device), []
    with Document(model, store, name="scored") as scorer:
        computed_tokens(scorer, TEXT, 1)
    with Document(model, store, name="scored") as asker:
        answer = asker.generate(TEXT, max_new_tokens=3, progress=lambda done, _: cached.append(done))
        assert (cached[0], computed_tokens(asker, [*TEXT, 5, 6], 150)) == (149, [2])
        with refused(naming="another prompt"):
            list(answer)
    store.open("scored").free()


def test_a_large_vocabulary_makes_smaller_chunks(store, device, monkeypatch):
    monkeypatch.setattr(forward, "SCORED_LOGITS", 50 * VOCABULARY - 1)
    with Document(model_of("llama", device), store) as scorer:
        assert computed_tokens(scorer, TEXT, 1) == [50, 50, 49]


def test_what_cannot_be_scored(store, device):
    with Document(model_of("llama", device), store, max_model_len=100) as scorer:
        for cause, tokens, start in [
            *(("start", TEXT[:9], start) for start in (0, 10, 1.5)),
            *(("token ids", tokens, 1) for tokens in ([], "text", [1, VOCABULARY], [[1, 2], [3, 4]])),
            ("position limit of 100", TEXT, 1),
        ]:
            with refused(naming=cause):
                scorer.score(tokens, start=start)
        assert computed_tokens(scorer, TEXT[:100], 1) == [99]
    with refused(naming="freed"):
        scorer.score(TEXT[:9])
    broken = new_model("llama").to(device)
    broken.lm_head.weight.data[3] = float("nan")
    with Document(broken, store) as scorer, refused(treedecode.Error, naming="not finite"):
        scorer.score(TEXT[:9])
