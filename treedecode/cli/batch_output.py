"""Takes the answers of a batch as they end, whether the model runs here or in a server."""

import time
from typing import Any

from ..errors import Error
from ..questions.answer_file import AnswerFile
from ..questions.question import Answer, Question
from .output import err
from .progress import LOG_EVERY_SECONDS
from .replies import print_reply


class BatchOutput:
    """Without a path, the answers are printed as plain text at the end, in the order of their questions."""

    def __init__(self, path: str | None, questions: list[Question], document: Any) -> None:
        self._file = None if path is None else AnswerFile(path, questions, document)
        self._left = self._file.left() if self._file else questions
        self._total, self._answers = len(questions), dict[int | str, list[Answer]]()
        self._answered = self._failed = self._tokens = 0

    def begin(self, model: Any) -> list[Question]:
        """`model` is whatever tells this model from others. Returns the questions that lack an answer."""
        if self._file:
            self._file.set_model(model)
        err.print(f"{self._total:,} question(s), {self._total - len(self._left):,} of them answered before")
        self._started = self._logged_at = time.monotonic()
        return self._left

    def add(self, question: Question, answers: list[Answer]) -> None:
        if error := answers[0].error:
            self._failed += 1
            err.print(f"question {question.id!r} has failed: {error}", soft_wrap=True)
            return
        if self._file:
            self._file.add(question, answers)
        else:
            self._answers[question.id] = answers
        self._answered += 1
        self._tokens += sum(answer.completion_tokens for answer in answers)
        if time.monotonic() - self._logged_at > LOG_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            err.print(f"answered {self._answered:,} of {len(self._left):,} question(s)")

    def end(self) -> None:
        for answer in (answer for question in self._left for answer in self._answers.get(question.id, ())):
            print_reply([(answer.reasoning, True), (answer.text, False)])
        seconds = time.monotonic() - self._started
        err.print(f"answered {self._answered:,} question(s) with {self._tokens:,} tokens in {seconds:.1f} s")
        if self._failed:
            raise Error(f"{self._failed:,} question(s) have failed, as told above, and have no answer")
