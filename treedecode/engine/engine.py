"""The store inside the caller's own MPI program."""

from typing import Any

from ..api.store import Store
from ..settings import Settings


class Engine(Store):
    """Calls are collective: every rank of `comm` passes the same arguments, and gets the same bits.

    `comm` is an mpi4py communicator, by default the world; without `mpirun` that is one rank.
    docs/api.md lists the flags.
    """

    def __init__(self, comm: Any = None, **flags: Any) -> None:
        settings = Settings.parse(flags)
        from .startup import start  # loads MPI, which importing treedecode must not

        core = start(comm, settings)
        super().__init__(core)
        self.device = core.backend.device
