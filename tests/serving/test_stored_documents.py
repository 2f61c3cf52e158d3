"""The model server and the documents in its state directory."""

import json
import sys

import pytest
from jobs import cached_tokens, model_server
from models.asking import TOKENIZER, chat_model, save_chat_model, stock_answer, stock_text, story
from support import command_line, run

import treedecode
from treedecode.transformers import Document

TEXTS = {name: story(300, seed) for seed, name in enumerate(("first", "second", "foreign", "damaged"))}


@pytest.fixture(scope="module")
def job(tmp_path_factory, preloaded):
    """Its cache holds only one of the documents."""
    folder = tmp_path_factory.mktemp("library")
    with treedecode.Engine(device="cpu", cache_size="32MiB", state_dir=folder) as engine:
        for name, text in TEXTS.items():
            model, system = chat_model("cpu", name == "foreign"), "Be brief." if name == "second" else None
            with Document(model, engine, name=name, text=text, system=system, tokenizer=TOKENIZER) as document:
                document.prefill()
    next((folder / "damaged").glob("*.safetensors")).write_bytes(b"")
    flags = "--state-dir=.", "--cache-size=1MiB"
    with model_server(folder, 2, save_chat_model(folder / "model"), *flags, preloaded=preloaded) as job:
        yield job


def test_a_prompt_that_begins_with_a_document_loads_it(job):
    for name, is_loaded in [("first", True), ("foreign", False), ("damaged", False), ("first", True)]:
        answer = job.chat(f"{TEXTS[name]}\n\nWho?", 6)
        assert answer.choices[0].message.content == stock_answer(TEXTS[name], "Who?")
        assert (cached_tokens(answer) > len(TEXTS[name])) == is_loaded


def test_the_commands_ask_by_name(job):
    folder, questions = job.endpoint.parent, ["Who?", "Why?"]
    expected = [stock_text(f"[system]Be brief.[user]{TEXTS['second']}\n\n{each}[assistant]") for each in questions]
    (folder / "questions.txt").write_text("\n".join(questions))
    flags = "--name=second", "--max-new-tokens=6"
    command_line("generate", *flags, "--prompts=questions.txt", "--output=out.jsonl", cwd=folder)
    rows = sorted(map(json.loads, (folder / "out.jsonl").read_text().splitlines()), key=lambda row: row["id"])
    assert [(row["text"], row["completion_tokens"]) for row in rows] == [(text, 6) for text in expected]
    assert all(row["cached_tokens"] > len(TEXTS["second"]) for row in rows)
    chat = "sh", "-c", 'echo Who? | "$@"', "sh", sys.executable, "-m", "treedecode", "chat"
    assert run([*chat, *flags], folder).startswith(f"{expected[0]}\n")
    assert "has no document 'third'" in run([*chat, "--name=third"], folder, succeeds=False)
