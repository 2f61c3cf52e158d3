"""Turns the messages or prompts of a request into token ids."""

import inspect
from typing import Any, NamedTuple

import pydantic_core

from ...errors import InvalidRequest
from ...questions.fields import InvalidField
from ...questions.question import Message, with_document
from ...transformers.chat import encode_chat, text_of
from ...transformers.reply import Detokenizer
from .model import ServedModel
from .requests import ChatMessage, CompletionRequest, Conversation, PastToolCall

# Beside the parameters of `apply_chat_template`, these names would not reach the template as plain variables.
RESERVED_VARIABLES = {"self", "tokenizer", "messages", "now", "conversations", "sanitize_control_tokens"}


class Prompt(NamedTuple):
    ids: list[int]
    echo: str = ""
    offsets: list[int] | None = None  # Each token begins here in `echo`. They are set if the prompt is scored.


def too_long(model: ServedModel, field: str, need: str) -> InvalidField:
    limit = f"the maximum context length is {model.setup.max_model_len} tokens ({model.setup.limit_reason})"
    return InvalidField(field, f"{limit}, but {need}", "context_length_exceeded")


def refuse_hopeless(model: ServedModel, field: str, characters: int) -> None:
    """Tokenizing takes far more time and memory than reading, so it is skipped where it cannot help."""
    if characters > model.longest_token * model.setup.max_model_len:
        raise too_long(model, field, f"the prompt has {characters} characters")


def listed_prompts(request: CompletionRequest) -> list[Any]:
    prompt = request.prompt
    return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else list(prompt)


def encode_prompt(model: ServedModel, request: CompletionRequest, given: str | list[int]) -> Prompt:
    """A raw prompt may spell control tokens, since that is how users apply a template of their own."""
    is_scored = request.echo and request.logprobs is not None
    if isinstance(given, str):
        refuse_hopeless(model, "prompt", len(given))
        if is_scored and not model.tokenizer.is_fast:
            raise InvalidField("echo", "this model's tokenizer gives no offsets, so send the prompt as token ids")
        encoded = model.tokenizer(
            given, add_special_tokens=request.add_special_tokens, return_offsets_mapping=is_scored
        )
        offsets = _starts(encoded["offset_mapping"]) if is_scored else None
        return Prompt(encoded["input_ids"], given if request.echo else "", offsets)
    model.check_ids("prompt", given)
    if not request.echo or len(given) > model.setup.max_model_len:
        return Prompt(given)
    text, pieces, offsets = Detokenizer(model.tokenizer), [], [0]
    for token in given:
        pieces.append(text.add(token))
        offsets.append(offsets[-1] + len(pieces[-1]))
    return Prompt(given, "".join(pieces) + text.flush(), offsets[:-1] if is_scored else None)


def _starts(spans: list[tuple[int, int]]) -> list[int]:
    """Some tokenizers leave a token's leading space out of its span, and give added tokens an empty span."""
    starts, reached = [], 0
    for start, stop in spans:
        starts.append(min(start, reached) if stop else reached)
        reached = max(reached, stop)
    return starts


def encode_conversation(model: ServedModel, request: Conversation) -> list[int]:
    options = dict(request.chat_template_kwargs)
    reserved = RESERVED_VARIABLES | set(inspect.signature(model.tokenizer.apply_chat_template).parameters)
    if taken := sorted(reserved & options.keys()):
        raise InvalidField("chat_template_kwargs", f"{taken[0]!r} is not a variable that a request may set")
    if request.reasoning_effort is not None:
        if "reasoning_effort" not in model.template_text:
            raise InvalidField("reasoning_effort", "this model's chat template has no such setting")
        options["reasoning_effort"] = request.reasoning_effort
    if request.tools:
        options["tools"] = [tool.model_dump(exclude_unset=True) for tool in request.tools]
    options["continue_final_message"] = request.continue_final_message
    wanted = request.add_generation_prompt
    options["add_generation_prompt"] = not request.continue_final_message if wanted is None else wanted
    messages = [_template_message(model, message) for message in request.messages]
    if request.document is not None:
        source, options["now"] = model.shelf.source(request.document)
        as_text = [message | {"content": text_of(message.get("content"))} for message in messages]
        messages = with_document(source.text, as_text, source.system)
    try:
        return encode_chat(model.chat_tokenizer, messages, **options)
    except (InvalidRequest, ArithmeticError, LookupError, AttributeError) as error:  # A template is a program.
        raise InvalidField("messages", str(error)) from None


def _template_message(model: ServedModel, message: ChatMessage) -> Message:
    fields = message.model_dump(include={"role", "content", "name", "tool_call_id"}, exclude_none=True)
    if message.role == "developer" and "developer" not in model.template_text:
        fields["role"] = "system"
    if reasoning := message.reasoning or message.reasoning_content:
        fields |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), reasoning)  # Templates differ.
    if message.tool_calls:
        fields["tool_calls"] = [_template_call(call) for call in message.tool_calls]
    return fields


def _template_call(call: PastToolCall) -> dict[str, Any]:
    try:
        arguments = pydantic_core.from_json(call.function.arguments or "{}")
    except ValueError as error:
        raise InvalidField("messages", f"the arguments of a tool call are not valid JSON: {error}") from None
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
