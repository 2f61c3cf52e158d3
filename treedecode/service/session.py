"""A client, as far as the order of requests is concerned."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import Error
from .protocol import Frame


class Upload(NamedTuple):
    sequences: list[int]
    layer: int


@dataclass(eq=False)
class Session:
    reply: Callable[[Frame], None]
    unnamed: set[int] = field(default_factory=set)
    upload: Upload | None = None
    asked_at: float = 0  # when its request came
    yields_until: float = 0  # see `Turns`


Request = tuple[Session, Frame]


def error_frame(error: Error) -> Frame:
    return Frame({"error": type(error).__name__, "message": str(error)}, [])
