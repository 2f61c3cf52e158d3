"""Detokenizes a model's reply as it streams, and separates its reasoning from its answer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

REASONING_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>": "<channel|>"}
# In gpt-oss's format, a header that names a channel stands before each part of the reply.
HEADER_STARTS, HEADER_END = ("<|start|>", "<|channel|>"), "<|message|>"
CHARACTER_TOKENS = 4  # One character takes at most so many tokens.


class Piece(NamedTuple):
    text: str
    is_reasoning: bool


def control_tokens(tokenizer: Any) -> dict[int, str]:
    return {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}


def last_visible(tokenizer: Any, prompt: list[int]) -> int:
    """Some templates open or close the reasoning themselves, with the prompt's last token that is not white space."""
    return next((token for token in reversed(prompt) if tokenizer.decode([token]).strip()), -1)


class ReplyDecoder:
    """Only real control tokens switch between reasoning and answer, not ordinary text that looks like one."""

    def __init__(self, tokenizer: Any, control: dict[int, str], prompt: list[int]) -> None:
        self._tokenizer, self._control, self._text = tokenizer, control, Detokenizer(tokenizer)
        self._has_headers = HEADER_END in control.values()
        self._reasoning = control.get(last_visible(tokenizer, prompt)) in REASONING_TAGS
        self._header: str | None = None
        self._has_answer = self._quotes_tags = False  # Once the answer has begun, a tag for reasoning is part of it.

    def add(self, token: int) -> Piece:
        tag = self._control.get(token)
        if self._header is not None:
            self._header += self._tokenizer.decode([token])
            if tag == HEADER_END:
                self._reasoning = "<|channel|>" in self._header and "<|channel|>final" not in self._header
                self._header = None
            return Piece("", self._reasoning)
        self._quotes_tags |= tag in REASONING_TAGS and self._has_answer
        is_tag = not self._quotes_tags and (tag in REASONING_TAGS or tag in REASONING_TAGS.values())
        if is_tag or (self._has_headers and tag in HEADER_STARTS):
            piece, self._text = self.flush(), Detokenizer(self._tokenizer, strip_start=True)
            self._reasoning, self._header = tag in REASONING_TAGS, tag if tag in HEADER_STARTS else None
            return piece
        text = self._text.add(token)
        self._has_answer |= not self._reasoning and bool(text.strip())
        return Piece(text, self._reasoning)

    def flush(self) -> Piece:
        return Piece(self._text.flush(), self._reasoning)


class Detokenizer:
    """A token's text depends on the token before it, and one character may take several tokens."""

    def __init__(self, tokenizer: Any, strip_start: bool = False, after: Sequence[int] = ()) -> None:
        """The text continues that of the tokens `after`."""
        self._tokenizer, self._strip_start = tokenizer, strip_start
        endings = (list(after[-count:]) for count in range(1, 2 * CHARACTER_TOKENS))
        self._context = next((ending for ending in endings if self._decode(ending)[:1] not in ("", "\ufffd")), [])
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._text_of(self._pending)
        if text and not text.endswith("\ufffd"):
            return self._release(len(self._pending), text)
        if len(self._pending) > 4 * CHARACTER_TOKENS:  # Else a run of stray bytes would be decoded again and again.
            settled = self._text_of(self._pending[:-CHARACTER_TOKENS])
            if text.startswith(settled):
                return self._release(len(self._pending) - CHARACTER_TOKENS, settled)
        return ""

    def flush(self) -> str:
        return self._release(len(self._pending), self._text_of(self._pending))

    def _release(self, count: int, text: str) -> str:
        self._context, self._pending = self._pending[:count] if text else self._context, self._pending[count:]
        if self._strip_start:
            text = text.lstrip()
            self._strip_start = not text
        return text

    def _text_of(self, tokens: list[int]) -> str:
        return self._decode(self._context + tokens)[len(self._decode(self._context)) :]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
