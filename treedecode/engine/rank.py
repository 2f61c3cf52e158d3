"""The state that a rank's operations share, and the guard around each of them."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from ..api.tensors import Tensor
from ..cache.admission import Admission
from ..cache.pool import Pool
from ..cache.record import Record
from ..comm.groups import Groups
from ..comm.topology import Topology
from ..errors import Error, InvalidRequest, Unavailable
from ..signals import deferred
from ..snapshot.transfer import Transfer
from ..tracing import traced
from .backend import Backend
from .captured import CapturedSequences
from .catalog import Catalog
from .storage import Storage


class Rank:
    def __init__(self, groups: Groups, backend: Backend, state_dir: Path | None) -> None:
        self.groups, self.topology, self.backend, self.mesh = groups, groups.topology, backend, backend.mesh
        self.pool = Pool(backend.memory)
        self.catalog = Catalog(self.pool, self.mesh)
        self.admission = Admission(self.pool, self.mesh, self.topology.gather)
        self.storage = Storage(state_dir, self.topology.rank, backend.memory, self.catalog, self.admission)
        self.captured = CapturedSequences(backend)
        self.transfer: Transfer | None = None
        self.side_transfer: Transfer | None = None  # A model server advances this one itself.
        self.may_checkpoint = state_dir is not None  # A checkpoint can fall between any two calls.
        self.lost: str | None = None  # This says why the engine refuses all calls.

    def enter(self, what: str, tensor: Tensor | None = None) -> None:
        """Begins a call that cannot be captured."""
        self.backend.enter(tensor)
        if self.backend.capturing:
            raise InvalidRequest(
                f"{what} cannot be part of a CUDA graph: only attend and decode can, at a size that fits one step"
            )

    def records(self, sequences: Iterable[int], pull: bool = True) -> list[Record]:
        """Returns the sequences and, with `pull`, learns the lengths that graph replays have brought them to."""
        records = []
        for sequence in sequences:
            records.append(record := self.catalog.get(sequence))
            if record.plan:
                if record.plan.is_open:
                    raise InvalidRequest("the sequence is in an open plan: leave the `with` block of plan() first")
                record.plan = None  # The caller may change it, so the plan must look at it afresh.
        if self.captured.entries and pull and not self.backend.capturing:
            self.captured.pull(records)
        return records

    def holders(self, record: Record) -> Topology:
        """Returns the ranks that hold the heads which this rank sees of a sequence."""
        return self.backend.axes[record.mesh].shards.topology if record.own_heads else self.topology

    def record(self, sequence: int, pull: bool = True) -> Record:
        return self.records([sequence], pull)[0]


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
SomeRank = TypeVar("SomeRank", bound=Rank)
Method = Callable[Concatenate[SomeRank, Arguments], Result]


def operation(method: Method[SomeRank, Arguments, Result]) -> Method[SomeRank, Arguments, Result]:
    """Refuses a lost engine, and loses it when this rank may have fallen out of step with the others."""

    @functools.wraps(method)
    def guarded(rank: SomeRank, /, *args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if rank.lost:
            raise Unavailable(rank.lost)
        try:
            rank.groups.faults.check()
            return method(rank, *args, **keywords)
        except BaseException as error:
            if rank.topology.size > 1 and (isinstance(error, Unavailable) or not isinstance(error, Error)):
                rank.lost = f"the engine was lost to an earlier {type(error).__name__}: {error}"
                rank.groups.faults.leave()
            raise
        finally:
            if rank.captured.pulled:
                rank.captured.push()
            rank.backend.leave()

    return traced(guarded)


def bookkeeping(method: Method[SomeRank, Arguments, Result]) -> Method[SomeRank, Arguments, Result]:
    """An operation that Ctrl-C must not cut in two. With several ranks it may wait, and Ctrl-C loses the engine."""

    @functools.wraps(method)
    def undivided(rank: SomeRank, /, *args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with deferred() if rank.topology.size == 1 else contextlib.nullcontext():
            return method(rank, *args, **keywords)

    return operation(undivided)
