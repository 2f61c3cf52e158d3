"""Keeps Ctrl-C from landing in the middle of the cache's bookkeeping."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

# Those whose handlers commonly raise, to end a program or to time it out.
INTERRUPTS = signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGUSR1


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """The Python handlers of signals that arrive within the block run at its end."""
    on_main_thread = threading.current_thread() is threading.main_thread()  # the only one that runs handlers
    handlers: dict[int, Any] = {n: found for n in INTERRUPTS * on_main_thread if callable(found := signal.getsignal(n))}
    arrived: list[tuple[int, Any]] = []
    deferring = True

    def defer(number: int, frame: Any) -> None:
        # If another signal cuts the restoring below short, this handler stays, and must then pass signals on.
        arrived.append((number, frame)) if deferring else handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        deferring = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in arrived:
            handlers[number](number, frame)
