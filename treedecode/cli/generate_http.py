"""Runs `treedecode generate` against a model server. Only text is sent, so this needs neither torch nor the model."""

import contextlib
import itertools
import signal
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from typing import TYPE_CHECKING, Any

from typer import Exit

from ..errors import InvalidRequest
from ..questions.question import MAX_NEW_TOKENS, Answer, Question, with_document
from .batch_output import BatchOutput
from .output import err
from .replies import Reply, print_reply, summary
from .supervision import INTERRUPTED, STOP_SIGNALS

if TYPE_CHECKING:
    from .model_client import ModelClient

OPEN_REQUESTS = 32


class ServerRun:
    """The document is `text`, or else the one that the server has stored under `name`."""

    def __init__(self, client: "ModelClient", text: str, system: str | None, name: str | None) -> None:
        self._client, self._text, self._system, self._name = client, text, system, name

    def _request(self, question: Question) -> tuple[list[Any], dict[str, Any]]:
        fields = {"max_tokens": MAX_NEW_TOKENS} | question.fields | {"temperature": question.temperature}
        return with_document(self._text, question.messages, self._system), fields | {"document": self._name}

    def stream(self, questions: list[Question]) -> None:
        with _ending_on_a_signal("the prefill"):
            for question in questions:
                reply = Reply()
                with contextlib.closing(self._client.stream(*self._request(question), reply)) as pieces:
                    first = next(pieces)
                    err.print(f"prompt: {reply.prompt_tokens:,} tokens, {reply.cached_tokens:,} of them cached")
                    print_reply(itertools.chain([first], pieces))
                stopped_by = "--max-new-tokens" if reply.finish_reason == "length" else None
                err.print(summary(reply.tokens, reply.seconds, stopped_by), soft_wrap=True)

    def answer_all(self, questions: list[Question], path: str | None) -> None:
        text = self._client.tokens_of(self._name) if self._name else self._text  # A name may get another text.
        output = BatchOutput(path, questions, [text, self._system, False])
        # This pool's threads do not keep the process alive, and its end cancels their requests.
        with _ending_on_a_signal("the questions that are left"), ThreadPool(OPEN_REQUESTS) as pool:
            for question, answers in pool.imap_unordered(self._answer, output.begin(self._client.model)):
                output.add(question, answers)
        output.end()

    def _answer(self, question: Question) -> tuple[Question, list[Answer]]:
        try:
            return question, self._client.answers(*self._request(question))
        except InvalidRequest as error:
            return question, [Answer(error=str(error))]


@contextlib.contextmanager
def _ending_on_a_signal(resumable: str) -> Iterator[None]:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        err.print(f"interrupted; the same command resumes {resumable}")
        raise Exit(INTERRUPTED) from None
