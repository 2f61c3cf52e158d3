"""Answers requests to tokenize and detokenize, in the shapes that vLLM uses."""

from typing import Any

from ...questions.fields import InvalidField
from .model import ServedModel
from .prompts import encode_conversation
from .requests import Conversation, DetokenizeRequest, TokenizeRequest


def tokenize(model: ServedModel, request: TokenizeRequest) -> dict[str, Any]:
    model.check_name(request.model)
    if request.prompt is not None:
        if for_chats := sorted(request.model_fields_set & Conversation.model_fields.keys() - {"model"}):
            raise InvalidField(for_chats[0], "it cannot be combined with `prompt`")
        special = request.add_special_tokens is not False
        ids = model.tokenizer.encode(request.prompt, add_special_tokens=special)
    elif not request.messages:
        raise InvalidField("prompt", "give either `prompt` or `messages`")
    elif request.add_special_tokens:
        raise InvalidField("add_special_tokens", "with `messages`, only the chat template adds special tokens")
    else:
        ids = encode_conversation(model, request)
    names = model.tokenizer.convert_ids_to_tokens(ids) if request.return_token_strs else None
    return {"count": len(ids), "max_model_len": model.setup.max_model_len, "tokens": ids, "token_strs": names}


def detokenize(model: ServedModel, request: DetokenizeRequest) -> dict[str, Any]:
    model.check_name(request.model)
    model.check_ids("tokens", request.tokens)
    return {"prompt": model.decode(request.tokens)}
