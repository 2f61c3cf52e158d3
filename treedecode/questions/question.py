"""A question about a document, its answer, and the text file of a stored document."""

import dataclasses
import json
from typing import Any

Message = dict[str, Any]
MAX_NEW_TOKENS = 256
LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
IMPLY_SAMPLING = ("top_k", "top_p", "min_p")


@dataclasses.dataclass
class Question:
    """`fields` are checked settings, with the names that the model server gives them."""

    id: int | str
    prompt: str | list[Message]
    fields: dict[str, Any]

    @property
    def messages(self) -> list[Message]:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt

    @property
    def samples(self) -> int:
        return self.fields.get("n", 1)

    @property
    def temperature(self) -> float:
        """Decoding is greedy unless a setting asks for sampling."""
        wants_sampling = self.samples > 1 or any(name in self.fields for name in IMPLY_SAMPLING)
        return self.fields.get("temperature", float(wants_sampling))


@dataclasses.dataclass
class Answer:
    """`finish_reason` is "stop" or "length". For a question that has failed it is "error", and `error` says why."""

    text: str = ""
    finish_reason: str = "error"
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning: str = ""
    error: str | None = None

    def __str__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True)
class Source:
    """A document's text, and all that is needed to make its cache again."""

    text: str
    model: str
    revision: str | None = None
    rope_scaling: dict[str, Any] | None = None
    system: str | None = None
    raw: bool = False

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self), ensure_ascii=False, indent=1).encode()

    @classmethod
    def decode(cls, content: bytes) -> "Source":
        return cls(**json.loads(content))


def with_document(text: str, messages: list[Message], system: str | None = None) -> list[Message]:
    """Puts the text before the user's first message. `system` applies unless the messages begin with their own."""
    chat = list(messages)
    if text:
        place = next((index for index, message in enumerate(chat) if message["role"] == "user"), None)
        if place is None:
            chat.insert(sum(message["role"] == "system" for message in chat[:1]), {"role": "user", "content": text})
        else:
            chat[place] = chat[place] | {"content": f"{text}\n\n{chat[place]['content']}"}
    if system is not None and chat[0]["role"] != "system":
        chat.insert(0, {"role": "system", "content": system})
    return chat
