"""Prints a model's reply as it streams, whether the model runs here or in a server."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import InvalidRequest


class TooLong(InvalidRequest):
    """A model server has no room for the prompt and its answer."""


@dataclass
class Reply:
    """What has arrived of a model server's answer so far."""

    text: str = ""
    tokens: int = 0
    seconds: float = 0.0  # This is the time from the first token to the latest.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    finish_reason: str | None = None


class ReplyPrinter:
    """Reasoning goes to standard error, and the answer to the output."""

    def __init__(self, shown: bool = True) -> None:
        self._shown, self._was_reasoning, self._has_answer = shown, False, False

    def __enter__(self) -> "ReplyPrinter":
        return self

    def add(self, text: str, is_reasoning: bool) -> None:
        if self._shown and text:
            if is_reasoning != self._was_reasoning:
                print("reasoning: " if is_reasoning else "\n", end="", file=sys.stderr, flush=True)
            self._was_reasoning, self._has_answer = is_reasoning, self._has_answer or not is_reasoning
            print(text, end="", file=sys.stderr if is_reasoning else sys.stdout, flush=True)

    def __exit__(self, exception: type | None, *_: object) -> None:
        """An empty answer has its line too, and an error or a signal is reported on a line of its own."""
        if self._was_reasoning:
            print(file=sys.stderr)
        if self._has_answer or (self._shown and not exception):
            print(flush=True)


def print_reply(pieces: Iterable[tuple[str, bool]]) -> None:
    """Each piece is a text and whether it is reasoning."""
    with ReplyPrinter() as printer:
        for piece in pieces:
            printer.add(*piece)


def summary(tokens: int, seconds: float, stopped_by: str | None) -> str:
    """`seconds` is the time from the first token to the last."""
    speed = f" at {(tokens - 1) / seconds:.1f} tokens/s" if tokens > 1 and seconds else ""
    return f"generated {tokens} tokens{speed}" + (f", stopped by {stopped_by}" if stopped_by else "")
