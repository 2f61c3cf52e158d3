"""Shows a prefill's progress, and estimates the time that is left."""

import datetime
import time

import numpy as np

from .output import err

LOG_EVERY_SECONDS = 30


def seconds_left(samples: list[tuple[int, float]], total: int) -> float | None:
    """`samples` holds pairs of cached tokens and time. A token's cost grows with its position, so this fits a line."""
    cached, clock = np.array(samples[1:], float).reshape(-1, 2).T  # The first chunk is slow, as it compiles kernels.
    if len(cached) < 4:
        return None
    middles, costs = (cached[1:] + cached[:-1]) / 2, np.diff(clock) / np.diff(cached)
    slope = max(np.polyfit(middles, costs, 1)[0], 0)
    return (total - cached[-1]) * (costs.mean() + slope * ((cached[-1] + total) / 2 - middles.mean()))


class PrefillProgress:
    """On a terminal this updates one line in place. In a log file it prints a new line every LOG_EVERY_SECONDS."""

    def __init__(self, shown: bool, what: str) -> None:
        self._shown, self._what, self._printed_at = shown, what, 0.0
        self._samples: list[tuple[int, float]] = []

    def __call__(self, cached: int, total: int) -> None:
        now = time.monotonic()
        self._samples.append((cached, now))
        (reused, start), left = self._samples[0], seconds_left(self._samples, total)
        if len(self._samples) == 1:
            self._print(f"{self._what}: {total:,} tokens, {reused:,} of them cached", True)
        elif cached == total:
            speed = (total - reused) / (now - start)
            self._print(f"prefilled {total - reused:,} tokens in {now - start:.1f} s ({speed:,.0f} tokens/s)", True)
        elif err.is_terminal or now - self._printed_at > LOG_EVERY_SECONDS:
            eta = "" if left is None else f", ETA {datetime.timedelta(seconds=round(left))}"
            self._print(f"prefill: {cached:,} of {total:,} tokens{eta}", not err.is_terminal)
            self._printed_at = now

    def _print(self, line: str, keep_line: bool) -> None:
        if self._shown:
            print("\x1b[K" * err.is_terminal + line, end="\n" if keep_line else "\r", file=err.file, flush=True)
