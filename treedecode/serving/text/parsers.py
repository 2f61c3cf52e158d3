"""Each parser splits the tokens of one reply into reasoning, answer and tool calls."""

import functools
import json
import re
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from ...transformers.reply import Detokenizer, Piece, ReplyDecoder
from .model import ServedModel

PROMPT_TAIL = 256  # The header of the assistant's turn lies within so many tokens of the prompt's end.
# A call in bare JSON begins like this. Llama 3 and Mistral write such calls.
CALL_OPENINGS = ('{"name"', '[{"name"', '{"type":"function"')


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str


Part = Piece | ToolCall


class Parser(Protocol):
    def add(self, token: int) -> list[Part]: ...

    def flush(self) -> list[Part]: ...


class PlainParser:
    def __init__(self, model: ServedModel, prompt: list[int]) -> None:
        self._text = Detokenizer(model.tokenizer, after=prompt)

    def add(self, token: int) -> list[Part]:
        return [Piece(self._text.add(token), False)]

    def flush(self) -> list[Part]:
        return [Piece(self._text.flush(), False)]


class ReasoningParser:
    def __init__(self, model: ServedModel, prompt: list[int]) -> None:
        self._reply = ReplyDecoder(model.tokenizer, model.control, prompt)

    def add(self, token: int) -> list[Part]:
        return self._route(self._reply.add(token))

    def flush(self) -> list[Part]:
        return self._route(self._reply.flush())

    def _route(self, piece: Piece) -> list[Part]:
        return [piece]


class JsonCallParser(ReasoningParser):
    """Holds back an answer that may consist of calls in JSON. With a `name`, it is the arguments of that function."""

    def __init__(self, model: ServedModel, prompt: list[int], offered: set[str], name: str | None = None) -> None:
        super().__init__(model, prompt)
        self._offered, self._name, self._held = offered, name, ""
        self._is_call: bool | None = True if name else None

    def _route(self, piece: Piece) -> list[Part]:
        if piece.is_reasoning or self._is_call is False:
            return [piece]
        self._held += piece.text
        if self._is_call is None:
            start = re.sub(r"\s", "", self._held)
            if start.startswith(CALL_OPENINGS):
                self._is_call = True
            elif not any(opening.startswith(start) for opening in CALL_OPENINGS):
                text, self._held, self._is_call = self._held, "", False
                return [Piece(text, False)]
        return []

    def flush(self) -> list[Part]:
        parts = super().flush()
        if self._name and self._held:
            return [*parts, ToolCall(_new_id(), self._name, self._held)]
        try:
            calls = [call for value in _json_values(self._held) for call in _calls_in(value)]
        except (ValueError, RecursionError):
            calls = []
        are_calls = calls and all(call.name in self._offered for call in calls)
        return [*parts, *(calls if are_calls else [Piece(self._held, False)])]


class TemplateCallParser:
    """Reads the model's own format of tool calls with transformers' parser."""

    def __init__(self, model: ServedModel, prompt: list[int], tools: list[dict[str, Any]]) -> None:
        self._model, self._raw_call, self._strip_start = model, "", True
        new_parser = functools.partial(model.tokenizer.get_response_parser, tools=tools, token_ids=True)
        try:
            self._parser = new_parser(model.response_template, prefix=prompt[-PROMPT_TAIL:])
        except ValueError:  # A custom template may lack the usual header, so that an example was read as a call.
            self._parser = new_parser(model.response_template, prefix=[])
        self._after_error: Parser | None = None

    def add(self, token: int) -> list[Part]:
        if self._after_error:
            return self._after_error.add(token)
        try:
            return self._parts(self._parser.feed([token]))
        except (ValueError, LookupError, TypeError):
            self._after_error = PlainParser(self._model, [token])
            return [Piece(self._raw_call, False)]  # A call that is malformed or cut short is handed over as text.

    def flush(self) -> list[Part]:
        if self._after_error:
            return self._after_error.flush()
        try:
            return self._parts(self._parser.finalize()[1])
        except (ValueError, LookupError, TypeError):
            return [Piece(self._raw_call, False)]

    def _parts(self, events: list[dict[str, Any]]) -> list[Part]:
        parts: list[Part] = []
        for event in events:
            if event["type"] == "region_open":
                self._strip_start = True
            elif event["field"] != "tool_calls":
                if text := event.get("text", "").lstrip() if self._strip_start else event.get("text", ""):
                    parts.append(Piece(text, event["field"] != "content"))
                    self._strip_start = False
            elif event["type"] == "region_chunk":
                self._raw_call += event["text"]
            else:
                parts += _calls_in(event["value"])
                self._raw_call = ""
        return parts


def _json_values(text: str) -> Iterator[Any]:
    """Models put white space, a comma or a semicolon between their calls."""
    while text := text.lstrip(" \t\r\n,;"):
        value, end = json.JSONDecoder().raw_decode(text)
        yield value
        text = text[end:]


def _calls_in(value: Any) -> list[ToolCall]:
    calls = []
    for item in value if isinstance(value, list) else [value]:
        function = item["function"] if isinstance(item, dict) and isinstance(item.get("function"), dict) else item
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError("a call needs a name")
        arguments = function.get("arguments", function.get("parameters"))
        if arguments is None and function is item:  # This is some other JSON that has a name.
            raise ValueError("a call needs arguments")
        text = arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)
        calls.append(ToolCall(_new_id(), function["name"], text.encode(errors="backslashreplace").decode()))
    return calls


def _new_id() -> str:
    return secrets.token_hex(5)[:9]  # Mistral's templates take only nine letters or digits.
