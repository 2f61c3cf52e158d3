"""Builds the prompts for questions about one text, without tokenizing that text again for each."""

import datetime
from typing import Any, NamedTuple

import numpy as np

from ..questions.question import Message, with_document
from .chat import encode_chat, encode_plain
from .padding import common_prefix

TAIL_CHARACTERS, OVERLAP_TOKENS = 2000, 32
PROBES = "What", "1", "\n", " "  # A tokenizer may join any of these with the end of the text.


class Framing(NamedTuple):
    """What stands around the text in a prompt. With `raw`, that is no chat template."""

    system: str | None = None
    raw: bool = False


class Prompter:
    """`tokens` are those with which the prompt of any plain question begins."""

    def __init__(self, tokenizer: Any, text: str, framing: Framing, now: datetime.datetime) -> None:
        self._tokenizer, self._text, self._framing, self._now = tokenizer, text, framing, now
        self._tail, probes = text[-TAIL_CHARACTERS:], [[{"role": "user", "content": probe}] for probe in PROBES]
        whole, self._short = self._encode(text, probes[0]), self._encode(self._tail, probes[0])
        # From here on, the prompt with only the text's tail has the same tokens as that with the whole text.
        self._joint = len(self._short) - common_prefix(whole[::-1], self._short[::-1])
        self._head = whole[: len(whole) - len(self._short) + self._joint]
        self.tokens = whole[: min(common_prefix(whole, self.encode(probe)) for probe in probes[1:])]

    def _encode(self, text: str, messages: list[Message]) -> np.ndarray:
        chat = with_document(text, messages, self._framing.system)
        if self._framing.raw:
            return np.array(encode_plain(self._tokenizer, chat), np.int32)
        return np.array(encode_chat(self._tokenizer, chat, self._now), np.int32)

    def encode(self, messages: list[Message]) -> np.ndarray:
        """The text stands before the first message of the user."""
        short = self._encode(self._tail, messages)
        if self._tail == self._text:
            return short
        if common_prefix(short, self._short) >= self._joint + OVERLAP_TOKENS:
            return np.concatenate([self._head, short[self._joint :]])
        return self._encode(self._text, messages)
