"""Decides from a request's tools and response format what the reply must look like, and how it is parsed."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

from ...questions.fields import InvalidField
from . import grammars
from .model import ServedModel
from .parsers import JsonCallParser, Parser, PlainParser, ReasoningParser, TemplateCallParser
from .requests import ChatRequest, CompletionRequest, NamedTool


class ReplyFormat(NamedTuple):
    new_parser: Callable[[ServedModel, list[int]], Parser]
    rules: str | None = None  # These are for `grammars.checked_grammar`.
    field: str = "response_format"  # The rules come from this field.


def reply_format(model: ServedModel, request: ChatRequest | CompletionRequest) -> ReplyFormat:
    rules = grammars.format_rules(request.response_format)
    if isinstance(request, CompletionRequest):
        return ReplyFormat(PlainParser, rules)
    functions, choice = [tool.function for tool in request.tools], request.tool_choice
    if rules and functions and choice != "none":
        raise InvalidField("response_format", "it would rule out every tool call; set `tool_choice` to `none`")
    new_parser = functools.partial(JsonCallParser, offered={function.name for function in functions})
    if isinstance(choice, NamedTool):
        named = next((function for function in functions if function.name == choice.function.name), None)
        if named is None:
            raise InvalidField("tool_choice", "it names a function that is not among `tools`")
        return ReplyFormat(functools.partial(new_parser, name=named.name), grammars.arguments_rules(named), "tools")
    if choice == "required":
        if not functions:
            raise InvalidField("tool_choice", "`required` needs `tools`")
        return ReplyFormat(new_parser, grammars.calls_rules(functions, request.parallel_tool_calls), "tools")
    if choice == "none" or not functions:
        return ReplyFormat(ReasoningParser, rules)
    return _optional_calls(model, request) or ReplyFormat(new_parser)


def _optional_calls(model: ServedModel, request: ChatRequest) -> ReplyFormat | None:
    """Returns None for a model without a format of its own."""
    advice = "set `tool_choice` to `required` or to one function"
    if "tools" not in model.template_text:
        raise InvalidField("tools", f"this model's chat template does not show tools to the model; {advice}")
    if any(tool.function.strict for tool in request.tools):
        raise InvalidField("tools", f"`strict` is enforced only for forced calls; remove it, or {advice}")
    if "tool_calls" not in (model.response_template or {}).get("fields", ()):
        return None
    if "token_ids" not in inspect.signature(model.tokenizer.get_response_parser).parameters:
        raise InvalidField("tools", f"the server's transformers is too old to parse calls; upgrade it, or {advice}")
    tools = [tool.model_dump(exclude_unset=True) for tool in request.tools]
    return ReplyFormat(functools.partial(TemplateCallParser, tools=tools))
