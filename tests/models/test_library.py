"""Documents in a state directory: how they are stored, found, shared, replaced and removed."""

import json
import shutil

import pytest
import torch
from asking import TOKENIZER, chat_model, stock_answer, story
from support import ROOT, filled, refused
from typer.testing import CliRunner

import treedecode
from treedecode.cli.main import app
from treedecode.snapshot import library
from treedecode.snapshot.directory import Directory
from treedecode.transformers import Document, stored_document

TEXT = story(400)


def engine_in(folder, **flags):
    return treedecode.Engine(**{"device": "cpu", "cache_size": "32MiB", "state_dir": folder} | flags)


def opened(engine, name="book", **keywords):
    return Document(chat_model(), engine, name=name, tokenizer=TOKENIZER, **keywords)


def store_text(folder, name="book", text=TEXT):
    with engine_in(folder) as engine, opened(engine, name, text=text) as document:
        document.prefill()


def reused(folder, name="book", expected=TEXT, text=None, **flags):
    """Asks in a new job, checks the answer, and returns whether the whole text was cached."""
    with engine_in(folder, **flags) as engine, opened(engine, name, text=text) as document:
        answer = document.ask("Who?", max_new_tokens=6)
    assert answer.text == stock_answer(expected, "Who?")
    return answer.cached_tokens >= len(expected)


def files_in(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def documents(*arguments, succeeds=True):
    result = CliRunner().invoke(app, ["documents", *map(str, arguments)])
    assert (result.exit_code == 0) == succeeds, result.output
    return result.stdout if succeeds else result.output


def test_the_name_is_enough_and_asking_writes_nothing(tmp_path):
    for name in ("book", "../a b/\u00e9"):
        store_text(tmp_path, name)
    store_text(tmp_path, "large", story(2500, 1))
    before = files_in(tmp_path)
    assert reused(tmp_path, cache_size="2MiB")
    assert reused(tmp_path, "../a b/\u00e9", text=f"{TEXT}\n\n\n")
    assert files_in(tmp_path) == before
    with engine_in(tmp_path) as engine, opened(engine, "other") as document, refused(naming="has no text"):
        document.ask("Who?")


def test_a_reopened_cache_is_ready_for_generate(tmp_path):
    store_text(tmp_path)
    model, counts, ids = chat_model(), [], torch.tensor([TOKENIZER.encode(f"[user]{TEXT}\n\nWho?[assistant]")])
    with engine_in(tmp_path) as engine, opened(engine) as document:
        with model.get_input_embeddings().register_forward_hook(lambda _, given, __: counts.append(given[0].numel())):
            tokens = model.generate(ids, past_key_values=document.cache, max_new_tokens=6)
        assert TOKENIZER.decode(tokens[0, -6:]) == stock_answer(TEXT, "Who?")
        assert sum(counts) < 50
        list(document.generate([5, 6, 7], max_new_tokens=2))  # Other tokens do not replace a text.
    assert reused(tmp_path)


def test_a_prefill_is_saved_as_it_goes_and_only_new_pages_are_written(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_document, "SAVE_EVERY_SECONDS", 0)

    def copy_midway(cached, total):
        if 500 < cached < total and not (tmp_path / "killed").exists() and library.find(tmp_path / "state", "book"):
            document._finish_saving()
            shutil.copytree(tmp_path / "state", tmp_path / "killed")

    with engine_in(tmp_path / "state") as engine, opened(engine, text=TEXT, chunk_tokens=16) as document:
        document.prefill(progress=copy_midway)
    (partial,) = json.loads(documents("list", "--json", "--state-dir", tmp_path / "killed"))
    assert (partial["complete"], 0 < partial["tokens"] < len(TEXT)) == (False, True)
    first_parts = set((tmp_path / "killed" / "book").glob("*.safetensors"))
    assert [reused(tmp_path / "killed"), reused(tmp_path / "killed")] == [False, True]
    assert first_parts & set((tmp_path / "killed" / "book").iterdir())


def test_a_job_that_cannot_write_still_answers(tmp_path, caplog):
    other_job = Directory(tmp_path / "book")
    other_job.lock()
    assert not reused(tmp_path, text=TEXT)
    assert caplog.text.count("stored nothing new of the document 'book': another job is writing") == 1
    with refused(treedecode.SnapshotError, naming="cached, but not stored"):
        store_text(tmp_path)
    other_job.unlock()


def test_a_reader_outlives_the_replacement_of_its_document(tmp_path, monkeypatch, caplog):
    store_text(tmp_path)
    load, edited = stored_document.StoredDocument.load, f"{TEXT[:1000]}{story(200, 1)}"

    def replace_first(*arguments):
        monkeypatch.undo()
        store_text(tmp_path, text=story(300, 2))
        store_text(tmp_path, text=edited)
        return load(*arguments)

    monkeypatch.setattr(stored_document.StoredDocument, "load", replace_first)
    with engine_in(tmp_path) as engine, opened(engine) as document:
        answer = document.ask("Who?", max_new_tokens=6)
    assert (answer.text, answer.cached_tokens > 1000) == (stock_answer(TEXT, "Who?"), True)
    assert "the text of the document 'book' is being replaced, which loses" in caplog.text
    assert len(list((tmp_path / "book").glob("text-*"))) == 1
    assert reused(tmp_path, expected=edited)


def test_copies_and_snapshots_are_found_by_their_names(tmp_path, rng):
    store_text(tmp_path)
    shutil.copytree(tmp_path / "book", tmp_path / "copy")
    with engine_in(tmp_path, restore=True) as engine:
        book = engine.open("book")
        book.save("saved")
        book.fork(name="renamed")
        book.free()
    assert reused(tmp_path, "copy")
    assert reused(tmp_path, "renamed")
    with refused(naming="has no text"):
        reused(tmp_path, "saved")
    assert [reused(tmp_path, "saved", text=TEXT), reused(tmp_path, "saved")] == [True, True]


def test_documents_and_the_users_own_files_never_replace_each_other(tmp_path, rng):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "one.txt").write_text("mine")
    store_text(tmp_path)
    with engine_in(tmp_path, restore=True) as engine:
        for name in ("book", "plain"):
            filled(engine, rng, 10).save(name)
        engine.open("book").save("backup")
    backup = files_in(tmp_path / "backup")
    for name in ("plain", "texts", "backup"):
        store_text(tmp_path, name, text := story(100, 1))
        assert reused(tmp_path, name, text)
    assert reused(tmp_path)
    assert [stored.name for stored in library.listed(tmp_path, pytest.fail)] == ["backup", "book", "plain", "texts"]
    with engine_in(tmp_path, restore=True) as engine:
        assert [engine.load(name).length() for name in ("book", "plain")] == [10, 10]
        engine.open("backup").free()
    assert (files_in(tmp_path / "backup"), len(files_in(tmp_path / "texts"))) == (backup, 1)


def test_a_job_that_does_not_restore_sets_aside_what_it_cannot_use(tmp_path):
    for seed in (0, 1):
        with engine_in(tmp_path) as engine, Document(chat_model("cpu", seed), engine, name="ids") as document:
            document.prefill([5, 6, 7])
    assert [stored.name[:5] for stored in library.listed(tmp_path, pytest.fail)] == ["ids", "ids-2"]
    with engine_in(tmp_path, restore=True) as engine, refused(naming="other weights"):
        opened(engine, "ids")


def test_a_prompt_that_leaves_the_text_does_not_shorten_the_document(tmp_path):
    with engine_in(tmp_path) as engine, opened(engine) as document:
        document.prefill(TOKENIZER.encode(f"[user]{TEXT}\n\nWhy?[assistant]"))
    with engine_in(tmp_path) as engine, opened(engine, text=TEXT) as document:
        document.ask([{"role": "system", "content": "Hm."}, {"role": "user", "content": "Who?"}], max_new_tokens=1)
    assert reused(tmp_path, text=TEXT)


def test_a_restoring_job_sees_documents_as_named_sequences(tmp_path):
    for name in ("book", "other"):
        store_text(tmp_path, name)
    with treedecode.spawn(2, device="cpu", cache_size="32MiB", state_dir=tmp_path, restore=True) as store:
        assert (store.names(), store.stats()["sequences"]) == (["book", "other"], 0)
        with refused(treedecode.AlreadyExists, naming="book"):
            store.create(kv_heads=1, head_dim=8, dtype="float32", name="book")
        assert store.open("book").length() > len(TEXT)
        store.open("other").free()
        assert store.names() == ["book"]
    assert [document["name"] for document in json.loads(documents("list", "--json", "--state-dir", tmp_path))] == [
        "book"
    ]
    assert reused(tmp_path)


def test_list_show_and_remove(tmp_path):
    shutil.copytree(ROOT / "tests" / "data" / "document-format-1", state := tmp_path / "state")
    (released,) = json.loads(documents("list", "--json", "--state-dir", state))
    for name in ("book", "damaged"):
        store_text(state, name)
    (state / "damaged" / "treedecode-manifest.json").write_text("{")
    (state / "book" / "notes.txt").write_text("mine")
    assert all(word in documents("list", "--state-dir", state) for word in ("book", released["name"], "KiB"))
    shown = json.loads(documents("show", "book", "--json", "--state-dir", state))
    assert (shown["characters"], shown["tokens"] > len(TEXT), shown["bytes"] > 0) == (len(TEXT), True, True)
    assert documents("show", "book", "--text", "--state-dir", state) == f"{TEXT}\n"
    assert "is damaged" in documents("show", "damaged", "--state-dir", state, succeeds=False)
    for name in ("book", "damaged", released["name"]):
        documents("remove", name, "--state-dir", state)
        assert "there is no document" in documents("remove", name, "--state-dir", state, succeeds=False)
    assert not list(state.rglob("*.safetensors"))
    assert [path.name for path in (state / "book").iterdir()] == ["notes.txt"]


def test_the_documents_of_a_running_service(tmp_path):
    store_text(tmp_path)
    endpoint = tmp_path / "endpoint.json"
    with treedecode.spawn(
        1, device="cpu", cache_size="32MiB", state_dir=tmp_path, restore=True, endpoint_file=endpoint
    ) as store:
        with opened(store, "new", text=story(50)) as document:
            document.prefill()
        assert [each["name"] for each in json.loads(documents("list", "--json", "--endpoint", endpoint))] == [
            "book",
            "new",
        ]
        with opened(store, text=TEXT) as document:
            assert document.ask("Who?", max_new_tokens=1).cached_tokens > len(TEXT)
        documents("remove", "book", "--endpoint", endpoint)
        assert store.names() == ["new"]
    assert [stored.name for stored in library.listed(tmp_path, pytest.fail)] == ["new"]
