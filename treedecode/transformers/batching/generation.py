"""The state of one answer. All ranks keep the same."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...api.sequence import Sequence
from .messages import Generate
from .prefixes import Node


@dataclass(eq=False)
class Generation:
    """A request has one for each choice. The others join when the first has prefilled the prompt, and reuse that."""

    order: Generate
    priority: tuple[int, int]  # These are the request's place among all arrivals, and the choice.
    prompt: np.ndarray
    generated: list[int] = field(default_factory=list)

    # These four are set only while it runs.
    seq: Sequence | None = None
    cached: int = 0
    node: Node | None = None  # Evicting this prefix would free nothing.
    stops: set[int] = field(default_factory=set)  # Its prefill leaves marks at these lengths.

    reused: int | None = None  # So many tokens were cached when it first ran.
    is_announced: bool = False  # The front has been told that the prompt is prefilled.
    scored: int = 0
    follows: "tuple[Generation, int] | None" = None  # It waits until that one has cached so many tokens.
    lacked_room_at: int = -1
    overtaken: int = 0
    sampling: Any = None  # Only rank 0 samples.

    @property
    def choice(self) -> int:
        return self.priority[1]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.generated)

    @property
    def unprefilled(self) -> int:
        """The last token is left to a decode step, which gives the logits of the next."""
        return self.length - 1 - self.cached

    @property
    def last_token(self) -> int:
        return self.generated[-1] if self.generated else int(self.prompt[-1])

    @property
    def is_scoring(self) -> bool:
        return self.order.prompt_logprobs is not None and not self.is_announced

    def tokens(self) -> np.ndarray:
        return np.concatenate([self.prompt, np.array(self.generated, np.int32)]) if self.generated else self.prompt

    def reusable(self) -> np.ndarray:
        """Scoring needs the logits of each token, which the cache does not keep."""
        return self.tokens()[: self.scored if self.is_scoring else -1]


def priority_of(generation: Generation) -> tuple[int, int]:
    return generation.priority
