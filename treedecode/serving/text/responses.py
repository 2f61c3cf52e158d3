"""Gives deltas the shape of OpenAI's responses. A whole response is made from the same deltas as a stream."""

import secrets
import time
from typing import Any

from ...questions.question import LOWEST_LOGPROB
from .answer import Answer
from .choice import Delta, ScoredToken
from .model import ServedModel
from .requests import ChatRequest

Json = dict[str, Any]


class Responses:
    def __init__(self, model: ServedModel, answer: Answer) -> None:
        self._model, self._answer, self._is_chat = model, answer, isinstance(answer.request, ChatRequest)
        self._has_logprobs = answer.orders[0].logprobs is not None
        chat_kind = "chat.completion.chunk" if answer.request.stream else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if self._is_chat else "cmpl-") + secrets.token_hex(12),
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model.setup.name,
        }

    def chunk(self, delta: Delta) -> Json:
        chunk, options = self._head | {"choices": [self._choice(delta, True)]}, self._answer.request.stream_options
        if options.include_usage or options.continuous_usage_stats:
            chunk["usage"] = self._answer.usage() if options.continuous_usage_stats else None
        return chunk

    def usage_chunk(self) -> Json:
        return self._head | {"choices": [], "usage": self._answer.usage()}

    def whole(self, deltas: list[Delta]) -> Json:
        by_choice: list[list[Delta]] = [[] for _ in self._answer.choices]
        for delta in deltas:
            by_choice[delta.index].append(delta)
        choices = [self._choice(_joined(own), False) for own in by_choice]
        return self._head | {"choices": choices, "usage": self._answer.usage()}

    def _choice(self, delta: Delta, is_chunk: bool) -> Json:
        choice: Json = {"index": delta.index, "logprobs": None, "finish_reason": delta.finish_reason}
        if self._is_chat:
            choice["delta" if is_chunk else "message"] = _message(delta, is_chunk)
        else:
            choice["text"] = delta.text
        if self._has_logprobs:
            choice["logprobs"] = (self._chat_logprobs if self._is_chat else self._text_logprobs)(delta.scored)
        return choice

    def _chat_logprobs(self, scored: list[ScoredToken]) -> Json:
        content = [
            self._entry(token, scores.logprob)
            | {"top_logprobs": list(map(self._entry, scores.top_ids, scores.top_logprobs))}
            for token, scores, _ in scored
            if scores
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        raw = self._model.token_bytes(token)
        return {"token": raw.decode(errors="replace"), "logprob": _finite(logprob), "bytes": list(raw)}

    def _text_logprobs(self, scored: list[ScoredToken]) -> Json:
        return {
            "tokens": [self._text(each.token) for each in scored],
            "token_logprobs": [_finite(each.logprobs.logprob) if each.logprobs else None for each in scored],
            "top_logprobs": list(map(self._likeliest, scored)),
            "text_offset": [each.offset for each in scored],
        }

    def _likeliest(self, scored: ScoredToken) -> dict[str, float] | None:
        if (scores := scored.logprobs) is None:
            return None
        likeliest: dict[str, float] = {}
        for token, logprob in zip([*scores.top_ids, scored.token], [*scores.top_logprobs, scores.logprob], strict=True):
            likeliest.setdefault(self._text(token), _finite(logprob))  # Of two with one text, the likelier stays.
        return likeliest

    def _text(self, token: int) -> str:
        return self._model.token_bytes(token).decode(errors="replace")


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB


def _joined(deltas: list[Delta]) -> Delta:
    return Delta(
        index=deltas[0].index,
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        calls={position: call for delta in deltas for position, call in delta.calls.items()},
        scored=[each for delta in deltas for each in delta.scored],
        finish_reason=deltas[-1].finish_reason,
        is_first=True,
    )


def _message(delta: Delta, is_chunk: bool) -> Json:
    message: Json = {"role": "assistant"} if delta.is_first else {}
    message["content"] = delta.text or (None if delta.calls else "")
    if delta.reasoning:  # Clients differ in which name they read.
        message["reasoning"] = message["reasoning_content"] = delta.reasoning
    if delta.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            | ({"index": position} if is_chunk else {})
            for position, call in delta.calls.items()
        ]
    return message
