"""Delays signals, so that Ctrl-C cannot leave the cache's bookkeeping half updated."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

# The handlers of these signals commonly raise an exception, to end a program or to time it out.
INTERRUPTS = signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGUSR1


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """If a signal arrives during the `with` block, its Python handler runs at the end of the block."""
    on_main_thread = threading.current_thread() is threading.main_thread()  # Only it runs signal handlers.
    handlers: dict[int, Any] = {n: found for n in INTERRUPTS * on_main_thread if callable(found := signal.getsignal(n))}
    arrived: list[tuple[int, Any]] = []
    deferring = True

    def defer(number: int, frame: Any) -> None:
        # A signal can interrupt the `finally` below and leave this handler installed. It must then forward signals.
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
