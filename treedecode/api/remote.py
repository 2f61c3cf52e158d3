"""The decorator that offers a method of `Driver` to the service's clients."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class Remote:
    """Describes how the server treats an operation. The request's fields come from the method's signature."""

    writes: bool = False  # It changes its sequences, so it waits while another client uploads to them.
    in_upload: bool = False  # A client may send it while its own upload is open.
    collective: bool = True  # Every rank runs it. Otherwise rank 0 answers alone.
    background: bool = False  # It reads or writes files, and other requests are served meanwhile.
    large_reply: bool = False  # Its reply can take megabytes, so it needs room in the budget for replies.
    reply_field: str | None = None  # The reply holds the result under this name, or else under the method's.
    arrays: int = 0  # The request carries this many arrays for each sequence.
    defaults: dict[str, Any] = field(default_factory=dict)  # Any other field that is left out counts as nil.

    def __call__(self, method: Method) -> Method:
        vars(method)["remote"] = self
        return method
