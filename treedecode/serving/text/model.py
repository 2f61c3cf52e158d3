"""What the front knows of the model: its tokenizer, its limits and how it writes tool calls."""

import copy
import sys
from collections.abc import Collection
from typing import Any

import transformers

from ...errors import NotFound
from ...questions.fields import InvalidField
from ...transformers.chat import encode_chat
from ...transformers.loading import load_tokenizer
from ...transformers.reply import control_tokens
from ..grammar import grammar_tokenizer
from ..messages import Setup
from .shelf import Shelf


class ServedModel:
    """Several threads may use this at once."""

    def __init__(self, setup: Setup, tokenizer: Any, response_template: dict[str, Any] | None = None) -> None:
        self.setup, self.tokenizer = setup, tokenizer
        tokenizer.chat_template = setup.chat_template or tokenizer.chat_template
        tokenizer.model_max_length = sys.maxsize  # The limit is the setup's, so the tokenizer must not warn of its own.
        tokenizer.encode("")  # The first call turns off any stored padding and truncation, which threads must not do.
        # Without a template, chats are encoded with a setting that stays in the tokenizer until the next call.
        self.chat_tokenizer = tokenizer if tokenizer.chat_template else copy.deepcopy(tokenizer)
        templates = tokenizer.chat_template or ""
        self.template_text: str = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self.response_template = getattr(tokenizer, "response_template", None) or response_template
        self.control = control_tokens(tokenizer)
        self.longest_token = max(map(len, tokenizer.get_vocab()))
        self.grammar_tokenizer = grammar_tokenizer(tokenizer, setup.vocabulary)
        self.shelf = Shelf(setup.state_dir)
        if setup.chat_template:  # A user's own template should fail at the start, and not with every chat.
            encode_chat(tokenizer, [{"role": "user", "content": "Hello"}])

    @classmethod
    def load(cls, setup: Setup) -> "ServedModel":
        return cls(setup, load_tokenizer(setup.source, revision=setup.revision), _family_response_template(setup))

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.setup.name):
            raise NotFound(f"this server has only the model {self.setup.name!r}")

    def check_ids(self, field: str, ids: Collection[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.setup.vocabulary:
            raise InvalidField(field, f"every token id must lie between 0 and {self.setup.vocabulary - 1}")

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def token_bytes(self, token: int) -> bytes:
        """These may be only a part of a character."""
        if self.grammar_tokenizer is None:
            return self.decode([token]).encode()
        return self.grammar_tokenizer.decode_bytes([token])


def _family_response_template(setup: Setup) -> dict[str, Any] | None:
    """Few tokenizers say how to parse their tool calls. For some families, transformers keeps a private table."""
    try:
        from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS as templates
    except ImportError:
        return None
    family = transformers.PretrainedConfig.get_config_dict(setup.source, revision=setup.revision)[0].get("model_type")
    return next((template for families, template in templates.items() if family in families), None)
