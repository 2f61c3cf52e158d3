"""A long cache that repeats some random tokens, so that the float64 reference need only visit those."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ... import Sequence, Store, reference
from .cases import Case, checked_error
from .timing import let_threads_settle, median_microseconds

MOST_DISTINCT_TOKENS = 4096


class Workload:
    """The cache has `parts` parts of the case's length, and each part repeats tokens of its own."""

    def __init__(self, case: Case, parts: int = 1) -> None:
        rng, tokens = np.random.default_rng(0), case.lengths[0]
        distinct = next(count for count in range(MOST_DISTINCT_TOKENS, 0, -1) if tokens % count == 0)
        self.case, self.repeats, self.q = case, tokens // distinct, case.random(rng, 1, case.q_heads)
        self.k, self.v = case.random(rng, 2, parts, distinct, case.kv_heads)
        self.expected = reference.attention(self.q, np.concatenate(self.k), np.concatenate(self.v))[0]
        let_threads_settle()

    def filled(self, store: Store, parts: Iterable[int] = (0,), **keywords: Any) -> Sequence:
        seq = store.create(**self.case.geometry, **keywords)
        for part in parts:
            for _ in range(self.repeats):
                seq.append(self.k[part], self.v[part])
        return seq

    def error(self, method: str, out: Any, slack: int = 1) -> float:
        return checked_error(method, out, self.expected, self.case.dtype, slack)

    def time(self, method: str, step: Callable[[], Any], repeats: int) -> tuple[float, float]:
        """Returns the microseconds and the error."""
        error = self.error(method, step())
        return median_microseconds(step, repeats), error

    def time_on(self, store: Store, method: str, repeats: int) -> tuple[float, float]:
        seq = self.filled(store)
        found = self.time(method, lambda: seq.attend(self.q), repeats)
        seq.free()
        return found
