"""What the server knows about a client, and about a request whose fields have been checked."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...api.driver import Work
from ...api.options import Options
from ..protocol.frames import Frame
from ..protocol.operations import ALL_OPERATIONS, OPERATIONS, find_operation


class Upload(NamedTuple):
    sequences: list[int]
    layer: int


@dataclass(eq=False)
class Session:
    reply: Callable[[Frame], None]
    unnamed: set[int] = field(default_factory=set)  # These sequences are private, and end with the session.
    upload: Upload | None = None
    asked_at: float = 0
    yields_until: float = 0  # `Fairness` sets this.


SERVER = Session(lambda reply: None)  # It makes the requests that no client waits for.


class Step(NamedTuple):
    works: list[Work]
    options: Options
    queries: int
    rows: int
    max_rows: int
    reply_bytes: int
    batch_key: tuple[Any, ...]  # Steps with equal keys can run as one batch.


class Request(Frame):
    """A frame whose fields have the right types. The checks that depend on a sequence are still to come."""

    def __init__(self, frame: Frame, session: Session = SERVER) -> None:
        super().__init__(frame.header, frame.arrays)
        self.operation = find_operation(frame, ALL_OPERATIONS if session is SERVER else OPERATIONS)
        self.arguments = self.operation.decode_request(frame)
        self.session, self.name, self.traits = session, self.operation.name, self.operation.traits
        self.sequences: list[int] = frame.header.get("sequences", [])
        self.step: Step | None = None  # It is kept, because a decoding loop sends the same header again.


def server_request(operation: str, **arguments: Any) -> Request:
    return Request(ALL_OPERATIONS[operation].encode_request(**arguments))
