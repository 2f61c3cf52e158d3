"""`bench documents`: loading a stored document beside prefilling it, and a batch of questions beside single ones."""

import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ... import Engine, Error
from ...transformers import Document
from ..harness import OURS, Row
from . import shapes

QUESTION_TOKENS, WARM_UP_TOKENS, READ_BYTES = 16, 4096, 16 << 20
ASKED_SINGLY = 8  # Each takes the same time, so these stand for all.


def measure(shape: str, tokens: int, questions: int, new_tokens: int, device: str, directory: Path) -> Iterator[Row]:
    model, tokenizer, rng = shapes.whole_model(shape, device), shapes.word_tokenizer(shape), np.random.default_rng(0)
    model.generation_config.eos_token_id = None

    def words(count: int) -> str:
        return " ".join(f"w{token}" for token in rng.integers(1000, size=count))

    with tempfile.TemporaryDirectory(dir=directory) as folder:
        case, flags = f"a document of {tokens}", {"device": device, "state_dir": folder}
        opened = functools.partial(Document, model, tokenizer=tokenizer)
        with Engine(**flags) as engine:
            with opened(engine, text=words(min(tokens, WARM_UP_TOKENS))) as document:
                document.prefill()
            with opened(engine, name="text", text=words(tokens)) as document:
                times = list[float]()
                document.prefill(progress=lambda *_: times.append(time.perf_counter()))
        files = sorted(Path(folder).rglob("*.safetensors"))
        plain = _cold_microseconds(files, lambda: _read(files))
        with Engine(**flags) as engine, opened(engine, name="text") as document:
            yield Row(case, OURS, _cold_microseconds(files, document.prefill), note="loading it")
            yield Row(case, "prefilling it", 1e6 * (times[-1] - times[0]))
            yield Row(case, "a plain read of its files", plain)
            yield from _questions(document, [words(QUESTION_TOKENS) for _ in range(questions)], new_tokens)


def _questions(document: Document, questions: list[str], new_tokens: int) -> Iterator[Row]:
    """Times a question. Each way is first run on short answers, which captures its graphs."""
    few = questions[:ASKED_SINGLY]
    ways = {
        OURS: lambda count: document.ask_all(questions, max_new_tokens=count),
        "one after another": lambda count: [document.ask(question, max_new_tokens=count) for question in few],
    }
    for method, ask in ways.items():
        ask(2)
        start, answers = time.perf_counter(), ask(new_tokens)
        seconds = (time.perf_counter() - start) / len(answers)
        if failed := next((answer for answer in answers if answer.completion_tokens != new_tokens), None):
            raise Error(f"an answer has ended early: {failed.error}")
        case = f"each of {len(questions)} questions, with {new_tokens} new tokens"
        yield Row(case, method, 1e6 * seconds, note=f"the mean of {len(answers)}")


def _cold_microseconds(files: list[Path], call: Callable[[], object]) -> float:
    """The files are first dropped from the operating system's page cache."""
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)


def _read(files: list[Path]) -> None:
    room = bytearray(READ_BYTES)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(room):
                pass
