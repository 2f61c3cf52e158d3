"""Shares time fairly between long calls, which arrive as the slices of an upload, and other clients' steps."""

import time

from .session import Session

IDLE_SECONDS = 0.005  # A client that is decoding sends its next request sooner than this.


class Fairness:
    """Alternating request by request would let a decoding client run only one layer per slice. So after each slice,
    the uploading client yields for as long as the slice took, or until the others fall idle."""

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
