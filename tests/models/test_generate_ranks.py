"""`treedecode generate --ranks` runs the model in ranks that it starts, and behaves like one process."""

import os
import re
import signal
import subprocess
import sys

import pytest
import torch
from forking import forked_command
from processes import descendants, has_ended
from support import CHILD_SECONDS, command_line, eventually, run, started
from tiny import new_model, new_tokenizer

from treedecode.service import launcher

TEXT = "It was a dark night. " * 150
COMMAND = [sys.executable, "-m", "treedecode"]


@pytest.fixture
def model(tmp_path):
    tokenizer = new_tokenizer("{{ messages[0].content }}")
    model = new_model("llama", vocab_size=len(tokenizer))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text(TEXT)
    return model


@pytest.fixture
def flags(model):
    """To mpirun, a lone colon would begin another program."""
    return ["generate", "--model=model", "--prompt", ":", "--max-new-tokens=4", "--device=cpu"]


@pytest.fixture
def named(flags):
    return [*flags, "--context=text.txt", "--name=text", "--state-dir=state"]


def cached(output):
    return int(re.search(r"([\d,]+) of them cached", output)[1].replace(",", ""))


def test_piped_contexts_and_cut_weights_give_the_stock_answer(model, flags, tmp_path):
    script = 'printf first | "$@" --context /dev/stdin --context <(printf second)'
    result = subprocess.run(
        ["bash", "-c", script, "bash", *COMMAND, *flags, "--ranks=2", "--weights=all", "--verify"],
        cwd=tmp_path,
        env=os.environ,  # It lacks what Open MPI has set in this process, with which another mpirun would fail.
        capture_output=True,
        text=True,
        timeout=CHILD_SECONDS,
    )
    tokenizer = new_tokenizer()
    tokens = model.generate(torch.tensor([tokenizer.encode("first\n\nsecond\n\n:")]), max_new_tokens=4)[0, -4:]
    assert (result.returncode, result.stdout) == (0, tokenizer.decode(tokens) + "\n"), result.stderr
    assert result.stderr.count("weights: all, cut over 2 ranks in 2 head group(s)") == 1
    assert float(re.search(r"from the stock model is (\S+),", result.stderr)[1]) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_keeps_the_work_so_far(named, tmp_path, number):
    with started([*COMMAND, *named, "--ranks=2", "--chunk-tokens=1"], tmp_path) as child:
        next(line for line in child.stdout if line.startswith("prefill:"))
        children = descendants(child.pid)
        child.send_signal(number)
        output = child.communicate(timeout=60)[0]
    assert (child.returncode, output.count("resumes")) == (-number if number == signal.SIGKILL else 75, 1), output
    eventually(lambda: all(map(has_ended, children)))
    assert 0 < cached(forked_command(*named, cwd=tmp_path)) < len(TEXT)


def test_a_signal_while_loading_ends_the_ranks_quietly(named, tmp_path):
    with started([*COMMAND, *named, "--ranks=2"], tmp_path) as child:
        next(line for line in child.stdout if line.startswith("combine:"))
        children = descendants(child.pid)
        child.send_signal(signal.SIGINT)
        output = child.communicate(timeout=60)[0]
    assert (child.returncode, output.splitlines()[-1]) == (75, "interrupted"), output
    eventually(lambda: all(map(has_ended, children)))


@pytest.mark.slow
def test_a_failed_start_leaves_the_checkpoint_as_it_was(named, tmp_path):
    def stored():
        return {path: path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file()}

    forked_command(*named, cwd=tmp_path)
    before, weights = stored(), tmp_path / "model" / "model.safetensors"
    assert command_line(*named, "--ranks=2", "--cache-size=512KiB", cwd=tmp_path, succeeds=False).count("error:") == 1
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-100])
    assert command_line(*named, "--ranks=2", cwd=tmp_path, succeeds=False).count("cannot read the weights") == 1
    assert stored() == before
    weights.write_bytes(whole)
    assert cached(command_line(*named, "--ranks=2", "--weights=replicated", cwd=tmp_path)) > len(TEXT)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--weights=half"], "--weights must be"),
        (["--weights=auto", "--endpoint=endpoint.json"], "drop --weights"),
        (["--ranks=2", "--name=text", "--state-dir=text.txt/state"], "as the state directory"),
        (["--ranks=2", "--cache-size=1000000GiB"], "cannot reserve a cache"),
    ],
)
def test_an_error_is_told_once(flags, tmp_path, more, cause):
    output = command_line(*flags, "--context=text.txt", *more, cwd=tmp_path, succeeds=False)
    assert output.count("error:") == 1
    assert cause in output.splitlines()[-1]


def test_a_bad_flag_under_mpirun_is_told_once(tmp_path):
    flags = "--model=model", "--context=text.txt", "--prompt=Q", "--weights=half"
    output = run(launcher.mpirun(2, "-m", "treedecode", "generate", *flags), tmp_path, succeeds=False)
    assert output.count("--weights must be") == 1
