"""The store inside the caller's own MPI program."""

import logging
from typing import Any

from ..api.store import Store
from ..settings import Settings

log = logging.getLogger(__name__)


class Engine(Store):
    """Calls are collective: every rank of `comm` passes the same arguments, and gets the same bits.

    `comm` is an mpi4py communicator, by default the world; without `mpirun` that is one rank.
    docs/api.md lists the flags.
    """

    def __init__(self, comm: Any = None, **flags: Any) -> None:
        settings = Settings.parse(flags)
        from .startup import start  # loads MPI, which importing treedecode must not

        self._core = start(comm, settings)
        super().__init__(self._core)
        self.device = self._core.backend.device

    def __exit__(self, *exception: object) -> None:
        if exception[0] and self._core.topology.size > 1:  # the other ranks may not be coming
            if self._core.storage.wants_checkpoint and not self._core.lost:
                log.warning("the engine ends on an exception, and so without a checkpoint")
            self._core.shut_down()
        self.close()
