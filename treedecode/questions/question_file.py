"""Reads and checks a list of questions, from a file or from Python."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from .. import checks
from ..errors import InvalidRequest
from .fields import Fields, InvalidField, Items, SamplingFields, validated
from .question import IMPLY_SAMPLING, MAX_NEW_TOKENS, Question
from .text_files import read_text

JSON_LINES = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv")


class Turn(Fields):
    role: Literal["system", "user", "assistant"]
    content: str


class Settings(SamplingFields):
    max_tokens: int | None = Field(None, ge=1)


class Line(Settings):
    id: int | str | None = None
    prompt: str | None = None
    messages: Items[Turn] = []


def checked_settings(given: dict[str, Any]) -> dict[str, Any]:
    return validated(Settings, _with_server_names(given)).model_dump(exclude_unset=True)


def _with_server_names(given: dict[str, Any]) -> dict[str, Any]:
    """The commands and `Document` say `max_new_tokens`, and in Python a token's id is a number."""
    fields = {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}
    for alias in ("max_new_tokens", "max_completion_tokens"):
        if alias in fields and "max_tokens" not in fields:
            fields["max_tokens"] = fields.pop(alias)
    if isinstance(bias := fields.get("logit_bias"), dict):
        fields["logit_bias"] = {str(token): value for token, value in bias.items()}
    return fields


def _question(given: Any, number: int, settings: dict[str, Any]) -> Question:
    if not isinstance(given, dict):
        raise InvalidRequest(f"it must be an object with a prompt or messages, not {checks.shown(given)}")
    own = validated(Line, _with_server_names(given)).model_dump(exclude_unset=True)
    name, prompts = own.pop("id", number), [own.pop(key) for key in ("prompt", "messages") if key in own]
    if len(prompts) != 1 or not prompts[0]:
        raise InvalidRequest("it must have either a prompt or messages")
    question = Question(name, prompts[0], settings | own)
    checks.messages(question.prompt)
    for text in (str(name), *question.fields.get("stop", ())):
        checks.text("the text", text)
    if question.fields.get("min_tokens", 0) > question.fields.get("max_tokens", MAX_NEW_TOKENS):
        raise InvalidField("min_tokens", "it must not exceed the most tokens of an answer")
    return question


def _checked(entries: Iterable[tuple[str, Any]], settings: dict[str, Any]) -> list[Question]:
    """Each entry comes with its place, for errors. Without an id, a question gets its number, counted from 1."""
    questions, places = list[Question](), dict[str, str]()
    for place, entry in entries:
        try:
            questions.append(question := _question(entry, len(questions) + 1, settings))
            if places.setdefault(str(question.id), place) != place:
                raise InvalidRequest(f"its id {question.id!r} is also that of {places[str(question.id)]}")
        except InvalidRequest as error:
            raise InvalidRequest(f"{place}: {error}") from None
    unused = [name for name in (*IMPLY_SAMPLING, "seed") if settings.get(name) is not None]
    if questions and not any(question.temperature for question in questions) and unused:
        raise InvalidRequest(f"{unused[0]} has no effect on greedy decoding: give a temperature above 0")
    return questions


def checked_questions(questions: Iterable[Any], settings: dict[str, Any]) -> list[Question]:
    if isinstance(questions, str | dict) or not isinstance(questions, Iterable):
        raise InvalidRequest(f"questions must be a list, not {checks.shown(questions)}")
    keys: dict[type, str] = {str: "prompt", list: "messages"}
    entries = ({keys[type(entry)]: entry} if type(entry) in keys else entry for entry in questions)
    return _checked(((f"question {n}", entry) for n, entry in enumerate(entries, 1)), checked_settings(settings))


def read_questions(path: Path, encoding: str | None, settings: dict[str, Any]) -> list[Question]:
    """Each line that is not empty is a question. Only a line feed ends one, not the other separators of Unicode."""
    if path.suffix.lower() in TABLES:
        raise InvalidRequest(f"{str(path)!r} is a table: save one question on each line as .txt, or as JSON Lines")
    text = read_text(path, "file of questions", encoding)
    lines = [(f"line {n} of {str(path)!r}", line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if path.suffix.lower() in JSON_LINES:
        return _checked(((place, _parsed(place, line)) for place, line in lines), checked_settings(settings))
    if lines[0][1].startswith('{"') and lines[0][1].endswith("}"):
        raise InvalidRequest(f"{lines[0][0]} looks like JSON: for JSON Lines, the file's name must end in .jsonl")
    return _checked(((place, {"prompt": line}) for place, line in lines), checked_settings(settings))


def _parsed(place: str, line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "it nests too deep")
        raise InvalidRequest(f"{place} is not JSON ({reason}): write one whole object on each line") from None
