"""Asks llguidance which tokens may come next in an answer that has to follow a grammar."""

import contextlib
import functools
from typing import Any

import llguidance
import llguidance.hf
import numpy as np

KEPT_GRAMMARS = 16


def grammar_tokenizer(tokenizer: Any, vocabulary: int) -> llguidance.LLTokenizer | None:
    """Returns None for a kind of tokenizer that llguidance does not know. Everything but grammars still works."""
    with contextlib.suppress(ValueError):
        return llguidance.hf.from_tokenizer(tokenizer, n_vocab=max(vocabulary, len(tokenizer)))
    return None


def starting_matcher(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
    matcher.compute_bitmask()
    return matcher


class Matcher:
    def __init__(self, matcher: llguidance.LLMatcher, end_tokens: list[int]) -> None:
        self._matcher, self._end_tokens = matcher, end_tokens

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)

    def allowed(self, vocabulary: int) -> np.ndarray:
        """Nothing is allowed once the matcher has failed, as it does at its limits of time and memory."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            return np.zeros(vocabulary, bool)
        mask = np.unpackbits(bits, count=vocabulary, bitorder="little").view(bool)
        mask[self._end_tokens] = self._matcher.is_accepting()  # A model may have more of them than its tokenizer.
        return mask


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: list[int]) -> None:
        self._tokenizer, self._end_tokens = grammar_tokenizer(tokenizer, vocabulary), end_tokens
        self._at_start = functools.lru_cache(KEPT_GRAMMARS)(starting_matcher)

    def matcher(self, grammar: str) -> Matcher:
        """Building one takes long and stalls the step, so all choices and later requests copy the first."""
        assert self._tokenizer, "the front refuses grammars for this tokenizer"
        return Matcher(self._at_start(self._tokenizer, grammar).deep_copy(), self._end_tokens)
