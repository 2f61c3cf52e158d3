"""Turns a list of chat messages into token ids with the model's chat template."""

import datetime
import inspect
import json
import re
from typing import Any

import jinja2

from ..errors import InvalidRequest
from ..questions.question import Message

DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])([^\\]*?)\1\s*\)""")


def encode_chat(
    tokenizer: Any, messages: list[Message], now: datetime.datetime | None = None, **options: Any
) -> list[int]:
    """Returns the prompt for the assistant's next turn. A control token in a message is encoded as plain text.

    A message's content is a string or a list of text parts. `now` is the date that the template prints, and `options`
    go to `apply_chat_template`. Without a template, the contents are joined as plain text.
    """
    if not (tokenizer.chat_template or options.get("chat_template")):
        return encode_plain(tokenizer, messages)
    texts = [text_of(message.get("content")) for message in messages]
    try:
        template = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        if now:  # transformers passes no functions to a template, so the date goes into the template's text.
            template = DATE_CALL.sub(lambda call: json.dumps(now.strftime(call[2]), ensure_ascii=False), template)
        given = json.dumps([_with_texts(messages, texts, False), options | {"chat_template": None}], ensure_ascii=False)
        options = {"add_generation_prompt": True} | options | {"chat_template": template}
        chat = _with_texts(messages, texts, _wants_parts(tokenizer, messages, options))
        options |= {"sanitize_control_tokens": _needs_sanitizing(tokenizer, template, given), "return_dict": False}
        return tokenizer.apply_chat_template(chat, tokenizer_kwargs={"verbose": False}, **options)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise InvalidRequest(f"cannot apply the chat template: {error}") from error


def encode_plain(tokenizer: Any, messages: list[Message]) -> list[int]:
    text = "\n\n".join(text_of(message.get("content")) for message in messages)
    return tokenizer.encode(text, split_special_tokens=True, verbose=False)


def text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        return "\n".join(part["text"] for part in content)
    raise InvalidRequest("a message's content must be a string or a list of text parts")


def _with_texts(messages: list[Message], texts: list[str], as_parts: bool) -> list[Message]:
    contents = [[{"type": "text", "text": text}] if as_parts else text for text in texts]
    return [message | {"content": content} for message, content in zip(messages, contents, strict=True)]


def _wants_parts(tokenizer: Any, messages: list[Message], options: dict[str, Any]) -> bool:
    """A template that expects a list of parts may silently print nothing for a string, so this tries both forms."""
    markers = [f"message{index}marker" for index in range(len(messages))]
    # Templates may leave out an assistant's earlier turns on purpose.
    needed = [marker for marker, message in zip(markers, messages, strict=True) if message.get("role") != "assistant"]
    failures: list[Exception] = []
    for as_parts in (False, True):
        try:
            text = tokenizer.apply_chat_template(_with_texts(messages, markers, as_parts), tokenize=False, **options)
        except (jinja2.TemplateError, TypeError) as error:
            failures.append(error)
        else:
            if all(marker in text for marker in needed):
                return as_parts
    raise failures[0] if failures else ValueError("it leaves out the text of a message")


def _needs_sanitizing(tokenizer: Any, template: str, given: str) -> bool:
    """Sanitizing also deletes two private-use characters, so it is used only if the text contains an added token."""
    spelled = [
        token for token in tokenizer.added_tokens_decoder.values() if token.content.strip() and token.content in given
    ]
    if "sanitize_control_tokens" in inspect.signature(tokenizer.apply_chat_template).parameters:
        return bool(spelled)
    if control := [token.content for token in spelled if token.special or token.content in template]:
        raise ValueError(
            f"the text contains {control[0]!r}, which this version of transformers would turn into a control token. "
            "Remove it, or run `pip install --upgrade transformers`"
        )
    return False
