"""Shares time between long calls, which come as the slices of an upload, and everyone else's steps."""

import time

from .session import Session

IDLE_SECONDS = 0.005  # a client that is decoding is back sooner than this


class Turns:
    """Taking turns request by request would give a decoder one layer for each slice. So after a slice its client
    yields for as long as that took, or until the others fall idle."""

    def __init__(self) -> None:
        self._others_served_at = 0.0

    def must_yield(self, session: Session) -> bool:
        return time.monotonic() < min(session.yields_until, self._others_served_at + IDLE_SECONDS)

    def served(self, sessions: list[Session], start: float) -> None:
        now = time.monotonic()
        for session in sessions:
            if session.upload:
                session.yields_until = now + (now - start)
            else:
                self._others_served_at = now
