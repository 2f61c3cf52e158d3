"""Turns the tokens of one answer into its text, and ends it at a stop string."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..questions.question import Answer
from ..questions.stop_strings import StopStrings
from .reply import Piece, ReplyDecoder, control_tokens

LAST_TOKENS = 64  # They tell whether the prompt has opened the model's reasoning.


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    listed = [*np.ravel(model.generation_config.eos_token_id).tolist(), tokenizer.eos_token_id]
    known = model.get_input_embeddings().num_embeddings
    return sorted({token for token in listed if token is not None and 0 <= token < known})


class AnswerText:
    def __init__(
        self,
        tokenizer: Any,
        prompt: np.ndarray,
        cached: int,
        stops: list[str],
        on_text: Callable[[str, bool], object] | None = None,
        min_tokens: int = 0,
    ) -> None:
        self._decoder = ReplyDecoder(tokenizer, control_tokens(tokenizer), prompt[-LAST_TOKENS:].tolist())
        self._stops, self._on_text, self._min_tokens = StopStrings(stops), on_text, min_tokens
        self.answer = Answer("", "length", len(prompt), cached)

    def add(self, token: int, is_end: bool) -> bool:
        """Returns whether the answer has stopped."""
        self.answer.completion_tokens += 1
        self._extend(Piece("", False) if is_end else self._decoder.add(token))
        if is_end or self._stops.found:
            self.answer.finish_reason = "stop"
        return is_end or self._stops.found

    def finish(self) -> Answer:
        if (rest := self._decoder.flush()).text:
            self._extend(rest)
        if held := self._stops.flush():
            self._write(held, False)
        return self.answer

    def _extend(self, piece: Piece) -> None:
        may_stop = not piece.is_reasoning and self.answer.completion_tokens > self._min_tokens
        self._write(self._stops.add(piece.text) if may_stop else piece.text, piece.is_reasoning)

    def _write(self, text: str, is_reasoning: bool) -> None:
        if is_reasoning:
            self.answer.reasoning += text
        else:
            self.answer.text += text
        if self._on_text:
            self._on_text(text, is_reasoning)
