"""Chooses the next token from the logits."""

from typing import Any

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from .. import checks
from ..errors import InvalidRequest

NOT_FINITE = -1


class Sampler:
    """Decoding is greedy unless a positive `temperature`, `top_k` or `top_p` is given."""

    def __init__(self, temperature: Any = None, top_k: Any = None, top_p: Any = None, seed: Any = None) -> None:
        self._filters = [] if top_k is None else [TopKLogitsWarper(checks.integer("top_k", top_k, 1, 1 << 30))]
        if top_p is not None:
            if not 0 < checks.number("top_p", top_p) <= 1:
                raise InvalidRequest(f"top_p must be above 0 and at most 1, not {top_p}")
            self._filters.append(TopPLogitsWarper(top_p))
        self._temperature = bool(self._filters) if temperature is None else checks.number("temperature", temperature)
        if self._temperature < 0:
            raise InvalidRequest(f"temperature must not be negative, and {temperature} is")
        if not self._temperature and (self._filters or seed is not None):
            raise InvalidRequest("top_k, top_p and seed have no effect on greedy decoding: give a temperature above 0")
        # A draw on the host takes one number, and gives the same token for a seed on any device.
        self._generator = (
            None if seed is None else torch.Generator().manual_seed(checks.integer("seed", seed, 0, 2**63))
        )

    def choose(self, logits: Any) -> int:
        """`logits` has the shape [1, vocabulary]. The result is NOT_FINITE if the largest logit is infinite or NaN."""
        largest, token = logits[0].max(dim=0)
        token = torch.where(largest.isfinite(), token, NOT_FINITE).item()
        if token == NOT_FINITE or not self._temperature:
            return token
        scores = (logits.double() - largest) / self._temperature
        for narrow in self._filters:
            scores = narrow(None, scores)
        shares = scores[0].softmax(0).cumsum(0)
        draw = torch.rand((), dtype=torch.float64, generator=self._generator).item()
        return torch.searchsorted(shares, shares[-1] * draw, right=True).item()
