"""Writes the llguidance grammars that enforce a response format or a tool call."""

import json
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher

from ...questions.fields import InvalidField
from ...transformers.reply import HEADER_END, REASONING_TAGS, last_visible
from ..grammar import starting_matcher
from .model import ServedModel
from .requests import Function, ResponseFormat

MOST_SCHEMA_BYTES = 1 << 17
# With free white space, a weak model can fill its whole answer with blanks.
JSON_STYLE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def format_rules(wanted: ResponseFormat) -> str | None:
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise InvalidField("response_format.json_schema", "this field and the type `json_schema` go together")
    if wanted.type == "text":
        return None
    return _json_rule("answer", wanted.json_schema.definition if wanted.json_schema else {"type": "object"})


def arguments_rules(function: Function, name: str = "answer") -> str:
    return _json_rule(name, {"type": "object"} | (function.parameters or NO_ARGUMENTS))


def calls_rules(functions: list[Function], several: bool) -> str:
    """The answer is a JSON list of calls. Each schema has a rule of its own, so that its references stay valid."""
    rules, calls = ['answer: "[" call (", " call)* "]"' if several else 'answer: "[" call "]"'], []
    for index, function in enumerate(functions):
        opening = f'{{"name": {json.dumps(function.name)}, "arguments": '
        calls.append(f'{json.dumps(opening)} arguments{index} "}}"')
        rules.append(arguments_rules(function, f"arguments{index}"))
    return "\n".join([*rules, "call: " + " | ".join(calls)])


def _json_rule(name: str, schema: dict[str, Any]) -> str:
    return f"{name}: %json {json.dumps(schema | JSON_STYLE)}"


def checked_grammar(model: ServedModel, field: str, rules: str, chat_prompt: list[int] | None) -> str:
    """`rules` define `answer`. In a chat, the model may reason before it."""
    if len(rules) > MOST_SCHEMA_BYTES:
        raise InvalidField(field, f"a request's schemas may have at most {MOST_SCHEMA_BYTES} bytes")
    if model.grammar_tokenizer is None:
        raise InvalidField(field, "llguidance cannot read this model's tokenizer, so no format can be enforced")
    reasoning = _reasoning(model, chat_prompt, model.grammar_tokenizer.is_special_token) if chat_prompt else ""
    grammar = LLMatcher.grammar_from_lark(f"start: {reasoning} answer\nTHOUGHT: /(?s:.*)/\nGAP: /\\n{{1,2}}/\n{rules}")
    is_error, problems = LLMatcher.validate_grammar_with_warnings(grammar, model.grammar_tokenizer)
    if not (is_error or problems) and (matcher := starting_matcher(model.grammar_tokenizer, grammar)).is_error():
        problems = [matcher.get_error()]
    if is_error or problems:  # A warning means that a part of the schema would not be enforced.
        raise InvalidField(field, f"the schema cannot be enforced: {problems[0].splitlines()[0][:500]}")
    return grammar


def _reasoning(model: ServedModel, prompt: list[int], is_special: Callable[[int], bool]) -> str:
    """Returns the part of the grammar that comes before the answer. Only a special token can end free text."""
    tag = {text: f"<[{number}]>" for number, text in model.control.items() if is_special(number)}
    if {HEADER_END, "<|channel|>", "<|start|>", "<|end|>"} <= tag.keys():
        channel, message = tag["<|channel|>"], tag[HEADER_END]
        analysis = f'{channel} "analysis" {message} THOUGHT {tag["<|end|>"]} {tag["<|start|>"]} "assistant"'
        return f'({analysis})? {channel} "final" {message}'
    last = model.control.get(last_visible(model.tokenizer, prompt))
    for opening, closing in REASONING_TAGS.items():
        if opening in tag and closing in tag and last != closing:
            rest = f"THOUGHT {tag[closing]} GAP?"
            if last == opening:
                return rest
            if closing in model.template_text:  # Models that never reason may share a tokenizer with some that do.
                return f"({tag[opening]} {rest})?"
    if last in REASONING_TAGS:
        raise InvalidField("messages", "the prompt opens reasoning whose end a grammar cannot tell; turn reasoning off")
    return ""
