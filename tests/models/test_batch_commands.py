"""`generate --prompts` and `score` as a user runs them, also with many jobs and with kills."""

import importlib.util
import json
import os
import re
import shlex
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from asking import TOKENIZER, chat_model, save_chat_model, stock_answer, story
from forking import forked, forked_command
from support import CHILD_SECONDS, ROOT, eventually, examples, run
from typer.testing import CliRunner

import treedecode
from treedecode.cli.main import app
from treedecode.snapshot import library
from treedecode.transformers import Document, stored_document

TEXT, QUESTIONS = story(600), [f"What is word {number}?" for number in range(6)]
BOOK = "--name=book", "--state-dir=state", "--device=cpu"
# Root would otherwise write wherever it likes.
OBEYING = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 and shutil.which("setpriv") else []


@pytest.fixture
def folder(tmp_path):
    save_chat_model(tmp_path / "model")
    (tmp_path / "book.txt").write_text(f"{TEXT}\n")
    (tmp_path / "questions.txt").write_text("\n".join(QUESTIONS))
    return tmp_path


def texts_in(path):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert all(row["cached_tokens"] > len(TEXT) for row in rows)
    return [row["text"] for row in sorted(rows, key=lambda row: row["id"])]


def test_a_stored_document_answers_a_file_also_from_a_read_only_folder(folder):
    assert "is stored" in forked_command("generate", "--model=model", "--context=book.txt", *BOOK, cwd=folder)
    run(["chmod", "-R", "a-w", "state"], folder)
    lines = [{"prompt": question} for question in QUESTIONS] + [{"id": 9, "prompt": "Long?", "max_tokens": 10**6}]
    (folder / "q.jsonl").write_text("\n".join(map(json.dumps, lines)))
    ask = *OBEYING, sys.executable, "-m", "treedecode", "generate", *BOOK, "--prompts=q.jsonl", "--output=out.jsonl"
    output = run([*ask, "--max-new-tokens=6", "--ranks=2"], folder, succeeds=False)
    assert "question 9 has failed" in output
    assert output.count("error:") == 1
    assert texts_in(folder / "out.jsonl") == [stock_answer(TEXT, question) for question in QUESTIONS]

    (folder / "out.jsonl").write_bytes((folder / "out.jsonl").read_bytes()[:-300])
    (folder / "q.jsonl").write_text("\n".join(map(json.dumps, lines[:-1])))
    assert re.search(r"6 question\(s\), [45] of them answered before", run([*ask, "--max-new-tokens=6"], folder))
    assert texts_in(folder / "out.jsonl") == [stock_answer(TEXT, question) for question in QUESTIONS]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--context=book.txt", "give questions"),
        ("--prompt=Who?", "give the document"),
        ("--name=book --state-dir=state --prompt=Who?", "has no document 'book'"),
        ("--name=book --state-dir=state --prompt=Who? --raw", "has its own --system and --raw"),
        ("--name=book --state-dir=state --context=book.txt --top-k=2", "need questions"),
        ("--context=book.txt --prompt=Who? --prompts=questions.txt", "either --prompt or --prompts"),
        ("--context=- --prompts=-", "only one file can be -"),
        ("--context=book.txt --prompts=questions.txt --seed=1", "seed has no effect"),
        ("--context=book.txt --prompt=Who? --min-p=2", "min_p: "),
        ("--context=book.txt --prompt=Who? --logit-bias={", "must be JSON"),
        ("--context=book.txt --prompt=Who? --encoding=klingon", "not a known text encoding"),
        ("--context=book.txt --prompt=Who? --samples=2 --verify", "--verify needs"),
    ],
)
def test_flags_that_do_not_go_together(folder, monkeypatch, flags, cause):
    monkeypatch.chdir(folder)
    result = CliRunner().invoke(app, ["generate", "--model=model", *flags.split()])
    assert (result.exit_code, cause in result.output) == (1, True), result.output


def test_score_gives_the_stock_loss(folder):
    plot = ["--plot=loss.png"] * bool(importlib.util.find_spec("matplotlib"))
    flags = "--model=model", "--context=book.txt", "--output=scores.jsonl", "--chunk-tokens=500", "--device=cpu"
    output, ids = forked_command("score", *flags, *plot, cwd=folder), torch.tensor([TOKENIZER.encode(TEXT)])
    with torch.no_grad():
        loss = chat_model()(ids, labels=ids).loss.item()
    assert float(re.search(r"scored: loss (\S+),", output)[1]) == pytest.approx(loss, abs=1e-4)
    first, *rows = map(json.loads, (folder / "scores.jsonl").read_text().splitlines())
    assert (first["logprob"], "".join(row["text"] for row in (first, *rows))) == (None, TEXT)
    assert -np.mean([row["logprob"] for row in rows]) == pytest.approx(loss, abs=1e-4)
    assert "1,025 to 2,048" in output
    assert not plot or (folder / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(
    not (shutil.which("jq") and importlib.util.find_spec("matplotlib")), reason="needs jq and matplotlib"
)
def test_the_commands_of_the_manual(folder):
    """With a tiny model, they print what the manual shows, apart from its numbers and answers."""
    page = ROOT / "docs" / "documents.md"
    blocks = "".join(examples(page, "console")).replace("HuggingFaceTB/SmolLM2-135M-Instruct", "model")
    steps = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", blocks, re.MULTILINE)
    assert len(steps) > 8
    for command, shown in steps:
        program, *arguments = shlex.split(command)
        if program == "cat":
            (folder / arguments[0]).write_text(shown)
        elif program == "treedecode":
            output = forked_command(*arguments, cwd=folder)
            assert set(re.findall(r"\b[a-z]{2,}\b", shown)) <= set(re.findall(r"\w+", output)), output
        else:
            assert run(["sh", "-c", command], folder).count("\n") == shown.count("\n")
    (folder / "own.jsonl").write_text("".join(examples(page, "json")))
    forked_command("generate", "--name=book", "--state-dir=library", "--prompts=own.jsonl", "--output=own", cwd=folder)
    ids = [json.loads(line)["id"] for line in (folder / "own").read_text().splitlines()]
    assert sorted(ids) == ["moods", "moods", "moods", "year"]


@pytest.mark.slow
def test_four_jobs_read_one_document_while_a_fifth_writes_another(folder):
    forked_command("generate", "--model=model", "--context=book.txt", *BOOK, cwd=folder)
    (folder / "other.txt").write_text(story(3000, 1))
    jobs = [[*BOOK, "--prompts=questions.txt", f"--output={job}.jsonl", "--max-new-tokens=6"] for job in range(4)]
    jobs.append(["--model=model", "--context=other.txt", "--name=other", *BOOK[1:], "--chunk-tokens=64"])
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda flags: forked_command("generate", *flags, cwd=folder), jobs))
    expected = [stock_answer(TEXT, question) for question in QUESTIONS]
    assert all(texts_in(folder / f"{job}.jsonl") == expected for job in range(4))
    assert [stored.name for stored in library.listed(folder / "state", pytest.fail)] == ["book", "other"]


def always_saving():
    stored_document.SAVE_EVERY_SECONDS = 0


@pytest.mark.slow
def test_kills_at_random_moments_never_damage_a_document(folder, rng):
    texts, states = [TEXT + story(600, seed) for seed in (1, 2)], []
    expected = {text: stock_answer(text, "Who?") for text in texts}
    flags = "--model=model", "--context=book.txt", "--chunk-tokens=16"
    for kill in range(20):
        (folder / "book.txt").write_text(texts[kill // 3 % 2])
        with forked("generate", *BOOK, *flags, cwd=folder, prepare=always_saving) as (job, printed):
            eventually(lambda: "document:" in printed(), CHILD_SECONDS)
            eventually(lambda: library.find(folder / "state", "book"))
            time.sleep(rng.uniform(0, 0.6))
            job.kill()
        shutil.copytree(folder / "state", copy := folder / f"copy {kill}")
        with treedecode.Engine(device="cpu", cache_size="32MiB", state_dir=copy) as engine:
            tokens = library.find(copy, "book").document["tokens"]
            with Document(chat_model(), engine, name="book", tokenizer=TOKENIZER) as document:
                answer = document.ask("Who?", max_new_tokens=6)
                assert (answer.text, answer.cached_tokens) == (expected[document.text], tokens)
        states.append(tokens)
    print("stored tokens after each kill:", states)
    assert len(set(states)) > 5
