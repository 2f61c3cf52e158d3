"""A real model over a real text, from Python and from the command line."""

import functools
import re
import signal
import sys

import pytest
import torch
from forking import forked, forked_command
from models import smollm2
from support import CHILD_SECONDS, ROOT, command_line, run, service, started
from tiny import new_model

import treedecode
from treedecode.service import launcher
from treedecode.transformers.chat import encode_chat

MODEL, STORY = smollm2.MODEL, ROOT / "tests" / "data" / "story.txt"
QUESTION = "Who leads the expedition?"
KEYWORDS = {"max_new_tokens": 16, "return_dict_in_generate": True, "output_logits": True}
pytestmark = pytest.mark.download


model, tokenizer = smollm2.model, smollm2.tokenizer


@functools.cache
def stock(model, tokenizer, text):
    turn = [{"role": "user", "content": f"{text}\n\n{QUESTION}"}]
    ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    return ids, model.generate(ids, prefill_chunk_size=256, **KEYWORDS)


@pytest.mark.parametrize(("ranks", "characters"), [pytest.param(1, 1000, marks=pytest.mark.slow), (3, None)])
def test_tokens_and_logits_are_those_of_eager_attention(model, tokenizer, ranks, characters):
    ids, expected = stock(model, tokenizer, text := STORY.read_text()[:characters])
    assert encode_chat(tokenizer, [{"role": "user", "content": f"{text}\n\n{QUESTION}"}]) == ids[0].tolist()
    with treedecode.spawn(ranks, device="cpu", cache_size="256MiB") as store:
        cache = treedecode.transformers.attach(model, store)
        found = model.generate(ids, past_key_values=cache, **KEYWORDS)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=0, atol=1e-3)


@pytest.fixture(scope="module")
def small(tmp_path_factory, tokenizer):
    """The flags for a tiny model with the real one's tokenizer."""
    directory = tmp_path_factory.mktemp("model")
    new_model("llama", vocab_size=len(tokenizer)).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return ["generate", f"--model={directory}", f"--context={STORY}", "--max-new-tokens=5", "--device=cpu"]


def cached(output):
    return [int(count.replace(",", "")) for count in re.findall(r"([\d,]+) of them cached", output)]


def test_generate_with_a_running_service(model, tokenizer, tmp_path):
    (tmp_path / "start.txt").write_text(text := STORY.read_text()[:1000])
    ids, expected = stock(model, tokenizer, text)
    flags = f"--model={MODEL}", "--context=start.txt", f"--prompt={QUESTION}", "--prompt=Where?", "--dtype=float32"
    with service(tmp_path, 2):
        output = forked_command("generate", *flags, "--max-new-tokens=16", "--name=story", cwd=tmp_path)
        assert "story" in command_line("status", cwd=tmp_path)
    assert tokenizer.decode(expected.sequences[0, ids.shape[1] :], skip_special_tokens=True) in output
    assert cached(output)[1] > ids.shape[1] - 15
    assert output.count("tokens/s") == 4


def test_generate_is_interrupted_and_goes_on_under_mpirun(small, tmp_path, preloaded):
    flags = [*small, "--prompt=Who?", "--name=story", f"--state-dir={tmp_path}"]
    with started([sys.executable, "-m", "treedecode", *flags, "--ranks=3", "--chunk-tokens=2"]) as child:
        next(line for line in child.stdout if line.startswith("prompt:"))
        child.send_signal(signal.SIGINT)
        assert "resumes" in child.communicate(timeout=60)[0]
    assert child.returncode == 75
    output = run(launcher.mpirun(2, *preloaded, "-m", "treedecode", *flags, "--verify", "--temperature=1"))
    assert output.count("generated 5 tokens") == 1
    assert float(re.search(r"from the stock model is (\S+),", output)[1]) < 1e-3
    assert float(re.search(r"attention is (\S+) from float64", output)[1]) < 1e-4
    assert cached(forked_command(*flags, cwd=tmp_path))[0] > 2000


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        pytest.param(["--max-new-tokens=8000"], "position limit", marks=pytest.mark.slow),
        pytest.param(["--cache-size=512KiB"], "more tokens need", marks=pytest.mark.slow),
        (["--name=story"], "--state-dir"),
        (["--model=other"], "more than once"),
        (["--dtype=int8"], "--dtype"),
        (["--context=missing.txt"], "No such file"),
    ],
)
def test_generate_refuses(small, tmp_path, flags, cause):
    usual = [flag for flag in small if not flag.startswith("--max-new-tokens")]  # A flag may be given only once.
    with forked(*usual, "--prompt=Who?", *flags, cwd=tmp_path) as (process, printed):
        process.join(CHILD_SECONDS)
        output = printed()
        assert process.exitcode == (2 if cause == "more than once" else 1), output
    assert cause in output
    assert "Traceback" not in output
