"""Every type of causal language model either gives the stock logits, or is refused with a reason."""

import collections
import contextlib

import pytest
import shrinking
import torch
import transformers
from tiny import prompt

import treedecode
from treedecode.transformers import Document


def difference(model, engine):
    """Prefills in uneven chunks and decodes, and then asks again from the middle. The prompts outlast the windows."""
    ids, worst = prompt(150), 0.0
    with Document(model, engine, chunk_tokens=37) as document:
        for asked in (ids, torch.hstack([ids[:, :100], prompt(9, seed=1)])):
            steps = [(token, document.logits) for token in document.generate(asked, max_new_tokens=3, stop=[])]
            text = torch.hstack([asked, torch.tensor([[token for token, _ in steps[:-1]]])])
            with torch.no_grad():
                expected = model(input_ids=text, use_cache=False).logits[0, -3:]
            errors = (torch.cat([logits for _, logits in steps]) - expected).abs()
            worst = max(worst, errors[expected.isfinite()].max().nan_to_num(1).item())
    return worst


def uses_the_interface(model):
    """Whether a text passes through an attention function that was registered with transformers."""
    calls, config = [], model.config.get_text_config(decoder=True)

    def spy(module, q, k, v, *_, **__):
        calls.append(module)
        raise StopIteration

    transformers.AttentionInterface.register("spy", spy)
    config._attn_implementation = "spy"
    with contextlib.suppress(Exception):
        model(input_ids=prompt(3), use_cache=False)
    config._attn_implementation = "eager"
    return bool(calls)


def verdict_of(model_type, engine):
    try:
        model = shrinking.build(shrinking.tiny_config(model_type))
        with torch.no_grad():
            assert not model(input_ids=prompt(153), use_cache=False).logits.isnan().any()
    except Exception as error:
        return "not built", False, repr(error)
    has_interface = uses_the_interface(model)
    try:
        error = difference(model, engine)
    except treedecode.InvalidRequest as refusal:
        return "refused", has_interface, str(refusal)
    return "matches" if error < 1e-3 else "WRONG", has_interface, f"{error:.1e}"


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_every_type_matches_or_is_refused(little_slack):
    """Run it with `-s` to see each type's verdict."""
    counts = collections.Counter()
    with treedecode.Engine(device="cpu", cache_size="256MiB") as engine:
        for model_type in shrinking.causal_types():
            verdict, has_interface, detail = verdict_of(model_type, engine)
            counts[verdict, has_interface] += 1
            print(f"{model_type}: {verdict}, {detail[:200]}")
    print(counts)
    assert not counts["WRONG", True] + counts["WRONG", False]
    assert counts["matches", True] >= 0.9 * (counts["matches", True] + counts["refused", True]) > 100
