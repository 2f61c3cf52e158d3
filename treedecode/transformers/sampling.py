"""Chooses the next token from the logits."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from .. import checks
from .greedy import NOT_FINITE, greedy


class Sampler:
    """Decoding is greedy unless a positive `temperature`, `top_k` or `top_p` is given."""

    def __init__(self, temperature: Any = None, top_k: Any = None, top_p: Any = None, seed: Any = None) -> None:
        self._temperature = checks.sampling(temperature, top_k, top_p, seed)
        self._filters = [] if top_k is None else [TopKLogitsWarper(int(top_k))]
        if top_p is not None:
            self._filters.append(TopPLogitsWarper(top_p))
        # A draw on the host takes one number, and gives the same token for a seed on any device.
        self._generator = None if seed is None else torch.Generator().manual_seed(int(seed))

    def choose(self, logits: Any) -> int:
        return self.choose_on_device(logits).item()

    def choose_on_device(self, logits: Any, engine_device: str = "cpu") -> Any:
        """`logits` has the shape [1, vocabulary]. The result is NOT_FINITE if the largest logit is infinite or NaN."""
        largest, tokens = greedy(logits, engine_device)
        if not self._temperature:
            return tokens[0]
        scores = (logits.double() - largest) / self._temperature
        for narrow in self._filters:
            scores = narrow(None, scores)
        shares = scores[0].softmax(0).cumsum(0)
        draw = torch.rand((), dtype=torch.float64, generator=self._generator).item()
        return torch.searchsorted(shares, shares[-1] * draw, right=True).where(tokens[0] >= 0, NOT_FINITE)

    def share_draws(self, broadcast: Callable[[int], int]) -> None:
        """Makes all ranks draw the same numbers, which follow from rank 0's global generator if there is no seed."""
        if self._temperature and not self._generator:
            self._generator = torch.Generator().manual_seed(broadcast(int(torch.randint(1 << 62, ()))))
