"""What the server knows about a client, and about a request whose fields have been checked."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ... import checks
from ...api.driver import Work
from ...api.options import Options
from ...errors import InvalidRequest
from ..protocol.frames import Frame
from ..protocol.operations import ALL_OPERATIONS, OPERATIONS

MAX_NESTING = 8


class Upload(NamedTuple):
    sequences: list[int]
    layer: int


@dataclass(eq=False)
class Session:
    reply: Callable[[Frame], None]
    unnamed: set[int] = field(default_factory=set)  # These sequences are private, and end with the session.
    upload: Upload | None = None
    requested_at: float = 0
    yields_until: float = 0  # Until this time, its upload lets other clients go first.


SERVER = Session(lambda reply: None)  # This is the session of the requests that the server makes itself.


class Step(NamedTuple):
    """An `attend` or `decode` that has passed all checks. A row is one query token of one head."""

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
        if checks.nests_deeper(frame.header, MAX_NESTING):
            raise InvalidRequest(f"a request's header may nest at most {MAX_NESTING} deep")
        allowed = ALL_OPERATIONS if session is SERVER else OPERATIONS
        self.operation = allowed[checks.choice("op", frame.header.get("op"), allowed)]
        self.arguments = self.operation.decode_request(frame)
        self.session, self.name, self.traits = session, self.operation.name, self.operation.traits
        self.sequences: list[int] = frame.header.get("sequences", [])
        self.step: Step | None = None  # This caches the checks, because a decode loop repeats its requests.


def server_request(operation: str, **arguments: Any) -> Request:
    return Request(ALL_OPERATIONS[operation].encode_request(**arguments))
