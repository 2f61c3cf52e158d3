"""Follows one user's request through the events of the ranks."""

from typing import Any

from ...transformers.batching.messages import Cancel, Generate, Prefilled, Scored, Token
from .choice import Choice, Delta
from .requests import ChatRequest, CompletionRequest


class Answer:
    """Send `orders` to the ranks, and `add` their events until it `is_complete`. There is an order for each prompt."""

    def __init__(self, request: ChatRequest | CompletionRequest, orders: list[Generate], choices: list[Choice]) -> None:
        self.request, self.orders, self.choices = request, orders, choices
        self._first_choice = {order.id: position * request.n for position, order in enumerate(orders)}
        self._open_choices = len(choices)
        self._prompt_tokens = sum(order_tokens(order) for order in orders)
        self._cached_tokens = self._completion_tokens = 0

    @property
    def is_complete(self) -> bool:
        return not self._open_choices

    def add(self, event: Scored | Prefilled | Token) -> tuple[list[Delta], list[Cancel]]:
        """Returns what the event adds, and what must be sent to the ranks because of it."""
        first = self._first_choice[event.id]
        cancels: list[Cancel] = []
        if isinstance(event, Token):
            choice = self.choices[first + event.choice]
            if choice.finish_reason:  # The token was on its way when a stop string ended the choice.
                return [], []
            self._completion_tokens += 1
            deltas = [choice.add(event)]
            if choice.finish_reason and not event.finish_reason:
                cancels.append(Cancel(event.id, event.choice))
        elif isinstance(event, Scored):
            deltas = [choice.echo_scored(event.logprobs) for choice in self.choices[first : first + self.request.n]]
        else:
            self._cached_tokens += event.cached_tokens
            is_end = not self.orders[first // self.request.n].max_tokens
            choices = self.choices[first : first + self.request.n]
            deltas = [delta for choice in choices if (delta := choice.end_prompt(is_end))]
        self._open_choices -= sum(delta.finish_reason is not None for delta in deltas)
        return deltas, cancels

    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def order_tokens(order: Generate) -> int:
    return len(order.prompt) // 4
