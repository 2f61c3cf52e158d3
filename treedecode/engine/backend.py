"""What the engine asks of a device."""

import abc
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ..api.driver import Work
from ..api.options import Options
from ..api.tensors import Tensor, from_host
from ..cache.placement import NEVER
from ..cache.pool import Memory
from ..cache.shard import Shard
from ..comm.groups import Axes
from ..comm.host import HostGroup
from ..comm.mesh import Mesh
from ..kernels.layout import Layout
from .arrays import Arrays
from .step import Step


class Entries(Protocol):
    """A run of `TableEntry` of abi.h in GPU memory, whose address CUDA graphs hold."""

    address: int
    owner: int

    def write(self, packed: bytes) -> None:
        """Queues a copy to the GPU."""

    def clear(self) -> None:
        """Queues the end of their ownership, after which a replay yields NaN and touches no block."""

    def fetch(self) -> np.ndarray:
        """Queues a copy from the GPU. The bytes are there after `Memory.synchronize`."""

    def release(self) -> None:
        """Lets another owner have them."""


class Backend(abc.ABC):
    device: str
    description: str
    combine_path: tuple[str, str]  # This says which path merges, and why.
    memory: Memory
    arrays: Arrays
    threads = 1
    sharers = 1  # So many ranks use this rank's GPU.

    def __init__(self, mesh: Mesh, own: Axes[HostGroup], mixed: Axes[HostGroup]) -> None:
        """`own` joins the ranks with this kind of device. `mixed` joins main and spare ranks, if there are both."""
        self.mesh, self.own, self.mixed, self.topology = mesh, own, mixed, own.ranks.topology
        self.axes = {mesh: own}  # A model with cut weights may add a mesh of its own.
        self.answers_everywhere = True  # Otherwise only rank 0 needs a step's result.
        self.capturing = False  # If set, the current call is being recorded into a CUDA graph.

    def needs_spares(self, step: Step) -> bool:
        return self.answers_everywhere or any(slot.shard.placement.spill_page < NEVER for slot in step.slots)

    def enter(self, tensor: Tensor | None) -> None:
        """Begins a call, whose first array is `tensor`."""
        return

    def leave(self) -> None:
        return

    def open_group(self, group: HostGroup, for_prefill: bool = False) -> None:
        """Prepares for merges and sums over a group. One `for_prefill` also carries large tensors."""
        return

    def nccl_of(self, group: HostGroup) -> Any:
        return None

    def serve_replays(self) -> None:
        """Does the merges between nodes that queued graphs ask the host for."""
        return

    def wait_for_replays(self) -> None:
        return

    def new_entries(self, count: int, initial: Callable[[int], bytes] | None = None) -> Entries:
        """With `initial`, which packs them for an owner, replays advance the entries. Otherwise they begin unowned."""
        raise AssertionError("only a device that reports `capturing` is asked for this")

    def deliver_from_host(
        self, step: Step, groups: Axes[HostGroup], out: np.ndarray, lse: np.ndarray
    ) -> tuple[Any, Any]:
        """Turns the float32 results of this rank's heads into those of `run`."""
        if step.gathers_heads:
            out = self._gather_heads(step, groups.ranks, out)
            lse = self._gather_heads(step, groups.ranks, lse) if step.options.return_lse else lse
        like = step.q.like
        return from_host(like, out), from_host(like, lse, keep_dtype=True) if step.options.return_lse else None

    def _gather_heads(self, step: Step, group: HostGroup, own: np.ndarray) -> np.ndarray:
        """This is a sum in which one rank of each head group fills that group's columns."""
        rows = own.reshape(len(own), -1)
        first, columns = step.mesh.head_group * rows.shape[1], step.mesh.head_groups * rows.shape[1]
        whole = group.sum(rows if step.mesh.leads_group else rows[:, :0], columns, first, step.signature)
        return whole.reshape(len(own), -1, *own.shape[2:])

    def sum(self, group: HostGroup, addends: Tensor) -> Any:
        return from_host(addends.like, group.sum(addends.to_host(), addends.shape[1], signature=addends.shape[0]))

    @abc.abstractmethod
    def can_shrink(self) -> bool: ...

    @abc.abstractmethod
    def shrink(self, capacity: int, kept_blocks: int) -> None:
        """Makes the cache smaller, and keeps the contents of its first blocks."""

    @abc.abstractmethod
    def takes_whole(self, work: Work, layout: Layout, options: Options) -> bool:
        """Whether `run` takes this one work although it does not fit one step."""

    def writes_weights(self, work: Work, layout: Layout, options: Options) -> bool:
        """Whether `write_weights` takes this work."""
        return self.takes_whole(work, layout, options)

    @abc.abstractmethod
    def store(self, shard: Shard, row: int, length: int, k: Tensor, v: Tensor) -> None:
        """Stores this rank's share of tokens whose positions begin at `length`."""

    @abc.abstractmethod
    def run(self, step: Step) -> tuple[Any, Any]:
        """Stores the new tokens, attends and merges. Returns the output and, if asked for, the log-sum-exp."""

    @abc.abstractmethod
    def weights(self, step: Step, lse: Tensor, start: int, stop: int, hidden: int) -> np.ndarray:
        """Returns [tokens, heads, keys from start to stop]. A masked key has `hidden`, and another rank's key has 0."""

    @abc.abstractmethod
    def write_weights(self, step: Step, lse: Tensor, out: Tensor) -> None:
        """Writes the weights of all keys into zeros on this device."""

    @abc.abstractmethod
    def close(self) -> None: ...
