"""A model and its tokenizer from the hub or a directory, and a question about a document as their token ids."""

import datetime
from typing import Any

import torch
import transformers

from ..errors import InvalidRequest, Unavailable
from .compatibility import check_config

PLACEHOLDER = "\ue000"  # a character for private use, which no template has


def _load(kind: Any, source: str, **keywords: Any) -> Any:
    try:
        return kind.from_pretrained(source, trust_remote_code=False, **keywords)
    except Exception as error:  # the hub, JSON, safetensors and each tokenizer library have their own
        raise InvalidRequest(f"cannot load the model {source!r}: {error}") from error


def load_config(source: str) -> Any:
    config = _load(transformers.AutoConfig, source)
    check_config(config)
    return config


def load_model(source: str, dtype: str, device: str) -> Any:
    transformers.logging.disable_progress_bar()
    if device != "cpu" and not torch.cuda.is_available():
        raise Unavailable("torch sees no GPU: install a CUDA build of it, or pass --device cpu")
    model, report = _load(transformers.AutoModelForCausalLM, source, dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise InvalidRequest(f"the model {source!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    try:
        return model.to(device)
    except torch.OutOfMemoryError as error:
        raise Unavailable(f"the weights must fit one device, and {device} has no room for them") from error


class Prompter:
    def __init__(self, source: str) -> None:
        self.tokenizer = _load(transformers.AutoTokenizer, source)
        self.has_template = bool(self.tokenizer.chat_template)
        self.tells_the_date = "strftime_now" in str(self.tokenizer.chat_template)

    def tokens(self, document: str, question: str, now: datetime.datetime) -> list[int]:
        """`now` is for templates that begin with the date, which would else spoil a kept document every day."""
        text, tokenizer = f"{document}\n\n{question}", self.tokenizer
        if not self.has_template:
            return tokenizer.encode(text, split_special_tokens=True, verbose=False)

        def rendered(content: str) -> str:
            turn = [{"role": "user", "content": content}]
            keywords = {"tokenize": False, "add_generation_prompt": True, "strftime_now": now.strftime}
            return tokenizer.apply_chat_template(turn, **keywords)

        def encoded(part: str, **keywords: Any) -> list[int]:
            return tokenizer.encode(part, add_special_tokens=False, verbose=False, **keywords)

        if not any(token.special and token.content in text for token in tokenizer.added_tokens_decoder.values()):
            return encoded(rendered(text))
        before, _, after = rendered(PLACEHOLDER).partition(PLACEHOLDER)  # what looks like a control token stays text
        return encoded(before) + encoded(text, split_special_tokens=True) + encoded(after)
