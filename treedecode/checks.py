"""Checks plain arguments, and raises errors that name the argument."""

import contextlib
import difflib
import math
import numbers
import os
import re
import reprlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .errors import InvalidRequest

MAX_NAME_LENGTH = 255
NOT_NUMBERS = bool, np.timedelta64  # Both count as `numbers.Integral`.


class _Shortener(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to print an integer of thousands of digits."""
        return repr(x) if (bits := x.bit_length()) <= 128 else f"<{'negative ' * (x < 0)}integer of {bits} bits>"


def shown(value: Any) -> str:
    """Returns a short, printable form of whatever a caller sent."""
    shortener = _Shortener()
    shortener.maxstring = shortener.maxother = 80
    return shortener.repr(value)


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def nests_deeper(value: Any, levels: int) -> bool:
    """Returns whether lists and dicts nest more than `levels` deep. `value` itself is the first level."""
    level = [value]
    for _ in range(levels):
        members = (member for outer in level for member in (outer.values() if isinstance(outer, dict) else outer))
        level = list({id(member): member for member in members if isinstance(member, list | dict)}.values())
        if not level:
            return False
    return True


def integer(what: str, value: Any, low: int, high: int) -> int:
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, numbers.Integral) and not isinstance(value, NOT_NUMBERS) and low <= int(value) <= high:
        return int(value)
    raise InvalidRequest(f"{what} must be an integer from {low} to {high}, not {shown(value)}")


def number(what: str, value: Any) -> float:
    """Accepts a finite number, or a zero-dimensional array that holds one."""
    if type(value) is float and math.isfinite(value):
        return value
    with contextlib.suppress(OverflowError, RuntimeError, TypeError):  # Huge integers and odd arrays do not convert.
        if getattr(value, "ndim", None) == 0 and not np.ma.is_masked(value):
            value = value.item()
        if isinstance(value, numbers.Real) and not isinstance(value, NOT_NUMBERS) and math.isfinite(value):
            return float(value)
    raise InvalidRequest(f"{what} must be a finite number that fits a float, not {shown(value)}")


def seconds(what: str, value: Any) -> float:
    if not 0 < (count := number(what, value)) <= 1e6:
        raise InvalidRequest(f"{what} must be a number of seconds above 0 and at most a million, not {shown(value)}")
    return count


def sampling(temperature: Any, top_k: Any, top_p: Any, seed: Any) -> float:
    """Returns the temperature. If none is given, it is 1 with `top_k` or `top_p`, and otherwise 0 for greedy."""
    if top_k is not None:
        integer("top_k", top_k, 1, 1 << 30)
    if top_p is not None and not 0 < number("top_p", top_p) <= 1:
        raise InvalidRequest(f"top_p must be above 0 and at most 1, not {top_p}")
    has_filter = top_k is not None or top_p is not None
    chosen = float(has_filter) if temperature is None else number("temperature", temperature)
    if chosen < 0:
        raise InvalidRequest(f"temperature must not be negative, and {temperature} is")
    if not chosen and (has_filter or seed is not None):
        raise InvalidRequest("top_k, top_p and seed have no effect on greedy decoding: give a temperature above 0")
    if seed is not None:
        integer("seed", seed, 0, 2**63)
    return chosen


def entries(what: str, value: Any) -> list[Any] | None:
    """Splits a list or an array along its first axis. Returns None for a single value."""
    try:
        return list(value) if isinstance(value, list | tuple) or np.ndim(value) else None
    except (RuntimeError, TypeError, ValueError) as error:
        raise InvalidRequest(f"{what} cannot be split into entries: pass a list or a plain, dense array") from error


def flag(what: str, value: Any) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    raise InvalidRequest(f"{what} must be True or False, not {shown(value)}")


def choice(what: str, value: Any, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    raise InvalidRequest(f"{what} must be one of {', '.join(choices)}, not {shown(value)}")


def name(value: Any) -> str:
    if isinstance(value, str) and 0 < len(value) <= MAX_NAME_LENGTH and value.isprintable():
        return value
    raise InvalidRequest(f"a name must be 1 to {MAX_NAME_LENGTH} printable characters, not {shown(value)}")


def text(what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(f"{what} must be a string, not {shown(value)}")
    if re.search("[\ud800-\udfff]", value):
        raise InvalidRequest(f"{what} {shown(value)} is not UTF-8")
    return value


def messages(question: Any) -> list[dict[str, Any]]:
    """A question is a string, or the messages of a conversation."""
    turns = [{"role": "user", "content": question}] if isinstance(question, str) else question
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) and "role" in turn for turn in turns)):
        raise InvalidRequest(f"a question must be a string or a list of messages with roles, not {shown(question)}")
    for turn in turns:
        text("the prompt", turn.get("content"))
    return turns


def stop_strings(value: Any) -> list[str]:
    stops = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise InvalidRequest(f"stop must be one or more strings that are not empty, not {shown(value)}")
    return stops


def path(what: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value) or not str(value).isprintable():
        raise InvalidRequest(f"{what} must be a path, not {shown(value)}")
    return Path(os.path.expanduser(value)).absolute()


def snapshot_name(value: Any) -> str:
    if not isinstance(value, str) or not value.isprintable() or not 0 < len(value.encode()) <= MAX_NAME_LENGTH:
        raise InvalidRequest(f"a snapshot's name must be 1 to {MAX_NAME_LENGTH} printable bytes, not {shown(value)}")
    if "/" in value or value[0] in ".@":
        raise InvalidRequest(
            f"a snapshot is a name inside the state directory, with no / and no leading . or @, not {value!r}"
        )
    return value


def known_keywords(what: str, given: Iterable[Any], known: Collection[str]) -> None:
    for keyword in given:
        if keyword not in known:
            close = difflib.get_close_matches(str(keyword)[:80], known, n=1)
            hint = f"did you mean {close[0]}? " if close else ""
            raise InvalidRequest(f"unknown {what} {shown(keyword)}: {hint}Known are {', '.join(known)}")
