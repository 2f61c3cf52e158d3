"""The store inside the caller's own MPI program."""

import logging
from typing import TYPE_CHECKING, Any

from .. import checks
from ..api.geometry import MAX_TOKENS
from ..api.sequence import Sequence
from ..api.store import Store
from ..errors import InvalidRequest
from ..settings import Settings
from .catalog import MAX_SEQUENCES
from .planned_step import PlannedStep

if TYPE_CHECKING:
    from .core import Core

log = logging.getLogger(__name__)


class Engine(Store):
    """Calls are collective: every rank of `comm` passes the same arguments, and gets the same bits.

    `comm` is an mpi4py communicator, by default the world; without `mpirun` that is one rank.
    docs/api.md lists the flags.
    """

    def __init__(self, comm: Any = None, **flags: Any) -> None:
        settings = Settings.parse(flags)
        from .startup import start  # loads MPI, which importing treedecode must not

        self._wrap(start(comm, settings))

    def _wrap(self, core: "Core") -> None:
        super().__init__(core)
        self._core, self.device = core, core.backend.device

    def open(self, name: str) -> Sequence:
        core, documents = self._core, self._core.storage.documents
        with self._lock:
            if documents and not core.lost and core.catalog.number_of(checks.name(name)) is None:
                is_stored = core.topology.rank == 0 and documents.can_open(name)
                if core.topology.gather(is_stored)[0]:
                    core.run_transfer(core.storage.open_document(name))
        return super().open(name)

    def planned_step(self, like: Sequence, slots: int, tokens: int | list[int] = 1) -> PlannedStep:
        """Returns a step for `slots` sequences with the geometry of `like`. Each slot adds so many `tokens`."""
        if not isinstance(like, Sequence) or like._driver is not self._core:
            raise InvalidRequest(f"like must be a sequence of this engine, not {checks.shown(like)}")
        slots, counts = checks.integer("slots", slots, 1, MAX_SEQUENCES), checks.entries("tokens", tokens)
        if counts is not None and len(counts) != slots:
            raise InvalidRequest(f"tokens must be one number or one for each of {slots} slots, not {len(counts)}")
        counts = [checks.integer("tokens", count, 1, MAX_TOKENS) for count in counts or [tokens] * slots]
        return PlannedStep(self._core, like, counts)

    def __exit__(self, *exception: object) -> None:
        if exception[0] and self._core.topology.size > 1:  # the other ranks may not be coming
            if self._core.storage.wants_checkpoint and not self._core.lost:
                log.warning("the engine ends on an exception, and so without a checkpoint")
            self._core.shut_down()
        self.close()


def engine_around(core: "Core") -> Engine:
    """Lets a model use the ranks of a running service. This is not public."""
    engine = Engine.__new__(Engine)
    engine._wrap(core)
    return engine


def rank_of(engine: Engine) -> "Core":
    """Gives the package's other parts an engine's topology, mesh and backend. This is not public."""
    return engine._core
