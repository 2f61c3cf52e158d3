"""The scheduler's orders and events. Whoever makes an order has checked everything that a user sent."""

from typing import Any, Literal

import msgspec

MOST_TOP_LOGPROBS = 20


class Message(msgspec.Struct, tag=True, array_like=True): ...


class Sampling(msgspec.Struct, array_like=True):
    """The defaults change nothing. Choice number i draws from the random stream of `seed` and i."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    seed: int = 0  # It lies between 0 and 2**64.


def sampling_of(fields: dict[str, Any], vocabulary: int) -> Sampling:
    """`fields` are checked, and have the meanings of a request's."""
    sampling = Sampling(**{name: fields[name] for name in Sampling.__struct_fields__ if name in fields})
    sampling.top_k = int(sampling.top_k) if 0 < sampling.top_k < vocabulary else 0
    if sampling.top_p == 0:  # The likeliest token always stays.
        sampling.top_p, sampling.top_k = 1.0, 1
    sampling.logit_bias = {int(token): bias for token, bias in sampling.logit_bias.items()}
    sampling.seed %= 2**64
    return sampling


class Generate(Message):
    """The prompt and `max_tokens` together must fit the model and the cache. `max_tokens` may be 0."""

    id: int
    prompt: bytes  # These are one or more token ids, as int32.
    max_tokens: int
    sampling: Sampling = msgspec.field(default_factory=Sampling)
    stop_ids: list[int] = []  # Any of them ends a choice. They include the model's own, unless `ignore_eos`.
    min_tokens: int = 0  # The stop ids cannot be chosen before so many tokens.
    choices: int = 1
    logprobs: int | None = None  # If set, tokens come with their log-probability and with so many of the likeliest.
    prompt_logprobs: int | None = None
    grammar: str | None = None  # This is a valid llguidance grammar for the whole reply.
    salt: str = ""  # Only requests with the same salt share prefixes.
    documents: list[tuple[str, int]] = []  # The prompt begins with so many tokens of each of these stored documents.


class Cancel(Message):
    """Events that are already on their way still arrive. A request or choice that has ended is ignored."""

    id: int
    choice: int | None = None


class Logprobs(msgspec.Struct, array_like=True):
    """These are the model's own, before temperature, penalties, bias and grammar. The likeliest comes first."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


class Started(Message):
    """The request has left the queue for the first time."""

    id: int


class Scored(Message):
    """These continue the prompt's log-probabilities, which begin with those of its second token."""

    id: int
    logprobs: list[Logprobs]


class Prefilled(Message):
    """This follows the last `Scored`, and comes before the first `Token`. It ends a request for no tokens."""

    id: int
    cached_tokens: int


class Token(Message):
    """With the reason "stop", the token is one of the stop ids."""

    id: int
    choice: int
    token: int
    finish_reason: Literal["stop", "length"] | None = None
    logprobs: Logprobs | None = None


class Failed(Message):
    """This ends a request with all its choices. Without an id it ends every request, and the service."""

    id: int | None
    message: str
    is_invalid: bool = False  # If set, a retry would fail in the same way.


Order = Generate | Cancel
Event = Started | Scored | Prefilled | Token | Failed
