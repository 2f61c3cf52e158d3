"""Turns the tokens of one choice into text, one token at a time."""

from typing import NamedTuple

import msgspec

from ...questions.stop_strings import StopStrings
from ...transformers.batching.messages import Logprobs, Token
from .parsers import Parser, Part, ToolCall
from .prompts import Prompt


class ScoredToken(NamedTuple):
    token: int
    logprobs: Logprobs | None  # A prompt's first token has none.
    offset: int  # The token begins here in the choice's text.


class Delta(msgspec.Struct):
    """This is what one event adds to a choice."""

    index: int
    text: str = ""
    reasoning: str = ""
    calls: dict[int, ToolCall] = {}  # The key is the call's position in the choice.
    scored: list[ScoredToken] = []
    finish_reason: str | None = None
    is_first: bool = False


class Choice:
    def __init__(
        self,
        index: int,
        prompt: Prompt,
        parser: Parser,
        stops: list[str],
        min_tokens: int,
        one_call: bool,
    ) -> None:
        self.index, self._prompt, self._parser, self._stops = index, prompt, parser, StopStrings(stops)
        self._min_tokens, self._one_call = min_tokens, one_call
        self.tokens = self._calls = self._echoed_tokens = self._echoed_characters = 0
        self._characters = len(prompt.echo)
        self.finish_reason: str | None = None

    def echo_scored(self, logprobs: list[Logprobs]) -> Delta:
        """Echoes as much of the prompt as these cover."""
        ids, offsets, start = self._prompt.ids, self._prompt.offsets or [], self._echoed_tokens
        scores: list[Logprobs | None] = [*logprobs] if start else [None, *logprobs]
        self._echoed_tokens = stop = start + len(scores)
        scored = list(map(ScoredToken, ids[start:stop], scores, offsets[start:stop]))
        return Delta(self.index, self._echo(offsets[stop] if stop < len(ids) else None), scored=scored)

    def end_prompt(self, is_end: bool) -> Delta | None:
        unscored = self._prompt.offsets is not None and not self._echoed_tokens  # The prompt has only one token.
        delta = self.echo_scored([]) if unscored else Delta(self.index, self._echo(None))
        if is_end:
            delta.is_first, delta.finish_reason = True, "length"
            self.finish_reason = "length"
        return delta if is_end or delta.text or delta.scored else None

    def add(self, event: Token) -> Delta:
        self.tokens += 1
        delta = Delta(self.index, is_first=self.tokens == 1)
        if event.logprobs:
            delta.scored.append(ScoredToken(event.token, event.logprobs, self._characters))
        if event.finish_reason != "stop":
            self._extend(delta, self._parser.add(event.token))
        if event.finish_reason:
            self._extend(delta, self._parser.flush())
        reason = "stop" if self._stops.found else event.finish_reason
        if self._calls and reason != "length" and (reason or self._one_call):
            self.finish_reason = "tool_calls"
        else:
            self.finish_reason = reason
        if self.finish_reason:
            delta.text += self._stops.flush()
            delta.finish_reason = self.finish_reason
        return delta

    def _echo(self, stop: int | None) -> str:
        text = self._prompt.echo[self._echoed_characters : stop]
        self._echoed_characters += len(text)
        return text

    def _extend(self, delta: Delta, parts: list[Part]) -> None:
        for part in parts:
            if isinstance(part, ToolCall):
                if not (self._one_call and self._calls):
                    delta.calls[self._calls] = part
                    self._calls += 1
            elif part.is_reasoning:
                delta.reasoning += part.text
            else:
                self._characters += len(part.text)
                delta.text += self._stops.add(part.text) if self.tokens > self._min_tokens else part.text
