"""`treedecode chat` holds a conversation with a model server, with one question on each line of its input."""

import contextlib
import importlib
import io
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from .. import checks
from ..errors import InvalidRequest
from ..questions.question import with_document
from ..questions.text_files import STANDARD_INPUT
from . import flags
from .inputs import context_paths, read_document
from .model_server import find_model_server, open_client
from .output import err
from .replies import Reply, TooLong, print_reply

if TYPE_CHECKING:
    from .model_client import ModelClient


def chat(
    context: flags.ContextFiles = None,
    more: flags.MoreFiles = None,
    name: Annotated[str | None, Option(help="A document that is stored in the server's state directory.")] = None,
    encoding: flags.Encoding = None,
    system: Annotated[str | None, Option(help="A system message to put before the document.")] = None,
    model: Annotated[str | None, Option(help="Fail unless the server has this model.")] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="The most tokens in each answer.", show_default="the rest of the context")
    ] = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    seed: flags.Seed = None,
    endpoint: flags.ModelEndpoint = None,
) -> None:
    """Talk with a running model server about a document. Ctrl-C stops an answer, and Ctrl-D ends the conversation."""
    paths = context_paths(context, more, Path(STANDARD_INPUT))  # The questions come from there.
    if name is not None and (paths or system is not None):
        raise InvalidRequest("a stored document has its own text and system message: give either --name or those")
    if encoding and not paths:
        raise InvalidRequest("--encoding needs a file to read")
    document, sampling = read_document(paths, encoding), {"top_k": top_k, "top_p": top_p, "seed": seed}
    fields = sampling | {"temperature": checks.sampling(temperature, **sampling), "max_tokens": max_new_tokens}
    if not (server := find_model_server(endpoint)):
        raise InvalidRequest("this service runs no model: start one with `treedecode serve --model MODEL`")
    client, is_typed = open_client(server, model), sys.stdin.isatty()
    conversation = Conversation(client, document, system, fields | {"document": name})
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if is_typed:
        err.print(f"This is {client.model}. Ctrl-C stops an answer, and Ctrl-D ends the conversation.", soft_wrap=True)
    for question in filter(str.strip, _typed_lines() if is_typed else _piped_lines()):
        try:
            conversation.ask(question)
        except InvalidRequest as error:
            if not is_typed:  # The later questions may depend on this one.
                raise
            err.print(f"error: {error}", soft_wrap=True)


class Conversation:
    """Each request repeats all turns. The server has them cached, and prefills only what is new."""

    def __init__(self, client: "ModelClient", document: str, system: str | None, fields: dict[str, Any]) -> None:
        self._client, self._document, self._system, self._fields = client, document, system, fields
        self._turns: list[dict[str, str]] = []

    def ask(self, question: str) -> None:
        """A question that gets no answer is forgotten. An answer that is stopped stays as far as it came."""
        turns, reply = [*self._turns, *checks.messages(question)], Reply()
        messages = with_document(self._document, turns, self._system)
        try:
            with contextlib.closing(self._client.stream(messages, self._fields, reply)) as pieces:
                print_reply(pieces)
        except KeyboardInterrupt:
            err.print("stopped")
        except TooLong as error:
            remedy = "Ask something shorter, or start a new chat" if self._turns else "Give it less text"
            raise TooLong(f"the conversation is too long: {error}. {remedy}") from error
        if reply.finish_reason == "length":
            err.print(f"stopped by {'--max-new-tokens' if self._fields['max_tokens'] else 'the end of the context'}")
        if reply.text or reply.finish_reason:
            self._turns = [*turns, {"role": "assistant", "content": reply.text}]


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):  # It is read like a context file, whatever the locale.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    return (line.removesuffix("\n") for line in sys.stdin)


def _typed_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # It gives `input` line editing and a history.
    while True:
        if not sys.stdout.isatty():  # `input` would write its prompt among the answers.
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            yield input("> " * sys.stdout.isatty())
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
