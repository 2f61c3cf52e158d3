"""Undoes temporary changes to a user's model, no matter when Ctrl-C arrives."""

from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def with_cleanup(call: Callable[[], Result], cleanup: Callable[[], object]) -> Result:
    """Runs `cleanup` twice, because Ctrl-C may cut one run short. It must be safe even if `call` did nothing.

    A `with` block would not do: an interrupt that falls inside `__enter__` or `__exit__` skips the cleanup.
    """
    try:
        try:
            return call()
        finally:
            cleanup()
    finally:
        cleanup()
