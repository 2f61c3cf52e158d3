"""The JSON Lines file of a run's answers. A later run reads it to learn which questions are left."""

import fcntl
import json
import os
import sys
from collections.abc import Iterator
from typing import IO, Any

import xxhash

from ..errors import InvalidRequest, SnapshotError
from .question import Answer, Question

STANDARD_OUTPUT = "-"
ROW_START = b'{"id": '
COUNTS = ("finish_reason", "prompt_tokens", "cached_tokens", "completion_tokens")


class AnswerFile:
    """Each row has a `key`, with checksums of its question, of these `settings` and of the model."""

    def __init__(self, path: str, questions: list[Question], settings: Any) -> None:
        self._path, self._questions, self._settings = path, questions, _checksum(settings)
        self._written: set[tuple[int | str, int]] = set()  # These are the id and the sample of each row.
        self._models: set[str] = set()
        self._file: IO[bytes] = sys.stdout.buffer if path == STANDARD_OUTPUT else self._open()
        if path != STANDARD_OUTPUT and os.path.isfile(path):
            self._resume()

    def _open(self) -> IO[bytes]:
        try:
            file = open(self._path, "a+b" if os.path.isfile(self._path) else "ab")  # noqa: SIM115
        except OSError as error:
            raise InvalidRequest(f"cannot write {self._path!r}: {error.strerror}") from error
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidRequest(f"another job is writing to {self._path!r}: give each its own --output") from None
        except OSError:
            pass  # Some cluster file systems have no locks.
        return file

    def _key(self, question: Question) -> str:
        return _checksum([self._settings, question.prompt, question.fields])

    def _resume(self) -> None:
        """Nothing is changed until the whole file has been found to be ours."""
        keys, size, line = {question.id: self._key(question) for question in self._questions}, 0, b"\n"
        for number, line, row in self._rows():
            if row is None:  # A job was killed while it wrote this line.
                self._file.truncate(size)
                return
            size += len(line)
            if not row:
                continue
            if keys.get(row["id"]) != str(row["key"]).partition("-")[0]:
                other = "with another prompt, document or setting" if row["id"] in keys else "that is not asked"
                raise InvalidRequest(
                    f"line {number} of {self._path!r} answers id {row['id']!r} {other}: name another --output"
                )
            self._written.add((row["id"], row.get("sample", 0)))
            self._models.add(str(row["key"]).partition("-")[2])
        if not line.endswith(b"\n"):
            self._write(b"\n")

    def _rows(self) -> Iterator[tuple[int, bytes, Any]]:
        """Yields each line with its row. That is empty for an empty line, and None for a torn one."""
        with open(self._path, "rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = json.loads(line) if line.strip() else {}
                except ValueError:
                    start = line.rstrip(b"\0")[: len(ROW_START)]  # A node that dies can leave zeros.
                    row = None if not line.endswith(b"\n") and ROW_START.startswith(start) else line
                is_ours = isinstance(row, dict) and "key" in row and isinstance(row.get("id"), int | str)
                if row is not None and line.strip() and not is_ours:
                    raise InvalidRequest(f"line {number} of {self._path!r} is no answer: name another --output")
                yield number, line, row

    def left(self) -> list[Question]:
        return [q for q in self._questions if any((q.id, n) not in self._written for n in range(q.samples))]

    def set_model(self, model: Any) -> None:
        """This comes later than the other settings, since a model's name does not tell whether it has changed."""
        self._model = _checksum(model)
        if self._models - {self._model}:
            raise InvalidRequest(
                f"the answers in {self._path!r} come from another model or dtype: name another --output"
            )

    def add(self, question: Question, answers: list[Answer]) -> None:
        rows = []
        for sample, answer in enumerate(answers):
            if (question.id, sample) in self._written:
                continue
            row: dict[str, Any] = {"id": question.id} | ({"sample": sample} if question.samples > 1 else {})
            row |= {"prompt": question.prompt, "text": answer.text}
            row |= {"reasoning": answer.reasoning} if answer.reasoning else {}
            row |= {name: getattr(answer, name) for name in COUNTS} | {"key": f"{self._key(question)}-{self._model}"}
            rows.append(json_line(row))
        self._write(b"".join(rows))

    def _write(self, content: bytes) -> None:
        try:
            self._file.write(content)
            self._file.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise SnapshotError(f"cannot write {self._path!r} ({error.strerror}): the same command resumes") from error


def json_line(row: dict[str, Any]) -> bytes:
    """Any script stays readable, but nothing that some readers take for the end of a line."""
    breaks = {ord(character): json.dumps(character)[1:-1] for character in "\x85\u2028\u2029"}
    return json.dumps(row, ensure_ascii=False).translate(breaks).encode() + b"\n"


def _checksum(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
