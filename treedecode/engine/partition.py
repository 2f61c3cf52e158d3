"""One rank's place in a model whose weights are cut over an engine's ranks."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..api.geometry import Geometry
from ..api.sequence import Sequence
from ..api.tensors import as_tensor
from ..comm.shares import Share
from .engine import Engine

if TYPE_CHECKING:  # These load MPI, which a client that imports the transformers package must not.
    from ..comm.host import HostGroup
    from ..comm.topology import Parcels

SUM_COLUMNS = 1024  # Ranks divide a large sum by rows, so one long row is folded into several.


class OwnHeadsSequence(Sequence):
    """Each rank passes and gets only its own heads. A named fork is an ordinary sequence again, for others to open."""

    def fork(self, length: int | None = None, *, name: str | None = None, **keywords: Any) -> Sequence:
        fork = super().fork(length, name=name, **keywords)
        if name is None:
            return OwnHeadsSequence(self._driver, self._lock, fork._handle, None)
        return Sequence(self._driver, self._lock, self._driver.open(name), name)


class Channel:
    """Carries large messages among a group of ranks. `nccl` is None unless each has a GPU of its own."""

    def __init__(self, engine: Engine, group: "HostGroup") -> None:
        self._core, self._lock, self._group = engine._core, engine._lock, group
        self.rank, self.size, self.nodes = group.topology.rank, group.size, group.topology.nodes
        self.nccl = self._core.backend.nccl_of(group)

    def swap(self, sends: "Parcels", receives: "Parcels") -> None:
        with self._lock:
            self._core.swap(self._group, sends, receives)

    def meet(self) -> None:
        """Waits for the other ranks, or names one that does not come."""
        nothing = [(rank, np.empty(0, np.uint8)) for rank in range(self.size) if rank != self.rank]
        self.swap(nothing, nothing)


class Partition:
    """Making one is collective, as are its methods."""

    def __init__(self, engine: Engine, layout: str, shares: list[Share]) -> None:
        self.engine, self.layout, self._core, self._lock = engine, layout, engine._core, engine._lock
        self.share = shares[self._core.topology.rank]
        with self._lock:
            self.mesh, self.group, self._unmerged = self._core.open_partition(shares)
        self._axes = self._core.backend.axes[self.mesh]
        # The sharers hold one copy of the weights. The shards hold the same heads, in any copy.
        self.sharers, self.shards = Channel(engine, self.group), Channel(engine, self._axes.shards)
        self.copy_of_shard = [share.copy for share in shares if share.head_group == self.share.head_group]

    @property
    def gpu_group(self) -> Any:
        """Kernels that write their part of a sum in place need this."""
        backend: Any = self._core.backend
        return backend.groups.of[self.group]

    def gather(self, value: Any) -> list[Any]:
        """Returns the values of the ranks that share this copy."""
        return self.group.topology.gather(value)

    def create(self, kv_heads: int | list[int], **keywords: Any) -> Sequence:
        """`kv_heads` counts this rank's."""
        geometry = Geometry.parse(kv_heads, **keywords).with_heads(lambda heads: heads * self.mesh.head_groups)
        with self._lock:
            return OwnHeadsSequence(self._core, self._lock, self._core.create_own_heads(geometry, self.mesh), None)

    def adopt(self, seq: Sequence) -> Sequence:
        """Returns what takes the place of an unnamed sequence. Its pages move if they lie on another mesh."""
        with self._lock:
            return OwnHeadsSequence(self._core, self._lock, self._core.adopt(seq._number, self.mesh), None)

    @contextlib.contextmanager
    def unmerged(self) -> Iterator[None]:
        """Within the block, attention gives the result over this rank's keys alone."""
        axes = self._core.backend.axes
        with self._lock:
            try:
                axes[self.mesh] = self._unmerged
                yield
            finally:
                axes[self.mesh] = self._axes

    def sum(self, tensor: Any) -> Any:
        """Returns the sum of a torch tensor over the ranks that share this copy. All get the same bits."""
        if self.group.size == 1 or not tensor.numel():
            return tensor
        columns = next(count for count in (SUM_COLUMNS, 256, 64, tensor.shape[-1]) if tensor.numel() % count == 0)
        with self._lock:
            matrix = as_tensor("a sum", tensor.detach().contiguous().view(-1, columns))
            return self._core.sum(self.group, matrix).view(tensor.shape)
