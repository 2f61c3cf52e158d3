"""Turns a model's tokens into text as they come, and tells its reasoning from its answer."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

REASONING_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>": "<channel|>"}
# In gpt-oss's format, a header that names a channel stands before each part of the reply.
HEADER_STARTS, HEADER_END = ("<|start|>", "<|channel|>"), "<|message|>"


class Piece(NamedTuple):
    text: str
    is_reasoning: bool


def decode_reply(tokenizer: Any, prompt: list[int], tokens: Iterable[int]) -> Iterator[Piece]:
    """Only real control tokens change the part. Text that merely spells one stays text."""
    control = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}
    has_headers, text = HEADER_END in control.values(), _Detokenizer(tokenizer)
    # Some templates open the reasoning themselves, at the end of the prompt.
    last = next((token for token in reversed(prompt) if tokenizer.decode([token]).strip()), -1)
    reasoning, header = control.get(last) in REASONING_TAGS, None
    for token in tokens:
        tag = control.get(token)
        if header is not None:
            header += tokenizer.decode([token])
            if tag == HEADER_END:
                reasoning, header = "<|channel|>" in header and "<|channel|>final" not in header, None
        elif tag in REASONING_TAGS or tag in REASONING_TAGS.values() or (has_headers and tag in HEADER_STARTS):
            yield Piece(text.flush(), reasoning)
            text = _Detokenizer(tokenizer, strip_start=True)
            reasoning, header = tag in REASONING_TAGS, tag if tag in HEADER_STARTS else None
        else:
            yield Piece(text.add(token), reasoning)
    yield Piece(text.flush(), reasoning)


class _Detokenizer:
    """A token's text depends on the token before it, and one character may take several tokens."""

    def __init__(self, tokenizer: Any, strip_start: bool = False) -> None:
        self._tokenizer, self._strip_start = tokenizer, strip_start
        self._context: list[int] = []
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        return self.flush() if text and not text.endswith("\ufffd") else ""

    def flush(self) -> str:
        text = self._pending_text().lstrip() if self._strip_start else self._pending_text()
        self._context, self._pending, self._strip_start = self._pending, [], self._strip_start and not text
        return text

    def _pending_text(self) -> str:
        before, after = (
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for tokens in (self._context, self._context + self._pending)
        )
        return after[len(before) :]
