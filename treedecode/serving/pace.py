"""Sizes the prefill of each step by time, so that answers keep flowing. Only rank 0 does this."""

# While others decode, a step prefills for this long, or for this many decode steps' time if that is longer.
SHARED_SECONDS, SHARED_STEPS = 0.1, 5
ALONE_SECONDS = 1.0  # This bounds how long a new request or a cancellation waits.


class Pace:
    def __init__(self) -> None:
        self._work_per_second = self._decode_seconds = 0.0

    def budget(self, others_decode: bool) -> float:
        seconds = max(SHARED_SECONDS if others_decode else ALONE_SECONDS, SHARED_STEPS * self._decode_seconds)
        return seconds * self._work_per_second

    def prefilled(self, work: float, budget: float, seconds: float) -> None:
        """A small chunk is slow for its size, so it can only raise the estimate."""
        if work > budget / 2 or work > self._work_per_second * seconds:
            self._work_per_second = work / seconds

    def decoded(self, seconds: float) -> None:
        """One slow step, as when a kernel is compiled, must not lengthen the next gap too."""
        self._decode_seconds = min(seconds, 1.5 * self._decode_seconds + 1e-3)
