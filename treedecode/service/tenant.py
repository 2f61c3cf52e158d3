"""What the service asks of a model server that runs in its ranks, between the requests of its own clients."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from ..comm.mesh import Mesh
from ..errors import Error
from ..snapshot.manifest import Entry
from .protocol.endpoint import Endpoint
from .protocol.frames import Frame

if TYPE_CHECKING:
    from ..engine.core import Core

TENANT_OP = "tenant"  # Frames with this operation pass from the tenant on rank 0 to those on the other ranks.


class Tenant(Protocol):
    failure: Error | None  # Once this is set, the service stops in good order.
    stepped_at: float

    def load(self, core: "Core") -> Mesh | None:
        """Every rank calls this before the checkpoint is restored, which is then put on the mesh that it returns."""

    def worth_of(self, entry: Entry) -> int | None:
        """Ranks the sequences that a restore may leave out for lack of room."""

    def start(self) -> None:
        """Every rank calls this after the checkpoint is restored."""

    def follow(self, frame: Frame) -> None:
        """Does what rank 0 does. Only rank 0 calls the methods below."""

    def lead(self, endpoint: Endpoint, broadcast: Callable[[Frame], None]) -> Endpoint:
        """Returns the endpoint to publish, once the tenant can answer."""

    def fileno(self) -> int:
        """This becomes readable when there is new work."""

    def step(self) -> bool:
        """Does a little of the work, and returns whether there was any."""

    def on_checkpoint(self, begins: bool) -> None: ...

    def close(self, reason: str) -> None: ...
