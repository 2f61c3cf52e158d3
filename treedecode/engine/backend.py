"""What the engine asks of a device, and the part of a step that is the same on each."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ..api.driver import Work
from ..api.options import DEFAULTS, Options
from ..api.rounding import host_queries, host_tokens
from ..api.tensors import HostTensor, Tensor, from_host
from ..cache.pool import Table
from ..cache.shard import Shard
from ..kernels import abi
from ..kernels.cpu import attend as cpu_kernels
from ..kernels.layout import Layout
from ..settings import Settings

if TYPE_CHECKING:
    from ..combine.host import HostTree
    from ..combine.topology import Topology

# A work, its shard, the length that its queries start from, and the address of the live shard or 0.
Placed = tuple[Work, Shard, int, int]
Describe = Callable[[Any], tuple[int, ...]]  # gives a tensor's `Array` of abi.h


class LiveShards(Protocol):
    """A sequence's shards as CUDA graphs read and advance them."""

    def address(self, layer: int) -> int: ...
    def push(self) -> None: ...
    def retire(self) -> None: ...

    def pull(self) -> bool:
        """Takes over the lengths, and returns whether a replay overran its reservation."""


class Backend(abc.ABC):
    device: str
    description: str
    capacity: int  # in blocks
    combine_path: tuple[str, str]  # which, and why
    pool_address: int

    def __init__(self, topology: "Topology", tree: "HostTree", settings: Settings) -> None:
        self.topology, self.tree = topology, tree
        self.capturing = False  # whether the current call is being recorded into a CUDA graph

    def enter(self, tensor: Tensor | None) -> None:
        """Begins a call, whose first array is `tensor`."""
        return

    def leave(self) -> None:
        return

    def synchronize(self) -> None:
        return

    def take(self, work: Work, dtype: str) -> Work:
        """The work with arrays that the kernels can read. `dtype` is the cache's."""
        q, k, v = self.take_queries(work.q), work.k, work.v
        if k and v:
            k, v = self.take_tokens("k", k, dtype), self.take_tokens("v", v, dtype)
        return Work(work.sequence, work.layer, q, k, v, work.at, work.later)

    def take_queries(self, q: Tensor) -> Tensor:
        return HostTensor(host_queries(q), q.like)

    def take_tokens(self, what: str, tokens: Tensor, dtype: str) -> Tensor:
        return HostTensor(host_tokens(what, tokens, dtype), tokens.like)

    def make_live(self, shards: list[Shard]) -> LiveShards:
        raise AssertionError("only a device that reports `capturing` is asked for this")

    @abc.abstractmethod
    def new_table(self) -> Table: ...

    @abc.abstractmethod
    def copy_block(self, source: int, target: int) -> None: ...

    @abc.abstractmethod
    def read_blocks(self, blocks: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def store(self, shard: Shard, length: int, k: Tensor, v: Tensor) -> None:
        """Stores this rank's share of tokens whose positions begin at `length`."""

    @abc.abstractmethod
    def step(self, placed: list[Placed], options: Options, signature: int) -> tuple[Any, Any]:
        """Stores, attends, combines and finishes."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def step_fields(
        self, layout: Layout, q_heads: int = 0, options: Options = DEFAULTS, signature: int = 0, count: int = 1
    ) -> tuple[Any, ...]:
        """A `Step` of abi.h."""
        scale = layout.head_dim**-0.5 if options.scale is None else options.scale
        dims = layout.head_dim, layout.value_dim
        return self.pool_address, layout.kv_heads, q_heads, *dims, scale, options.causal, signature, count


def work_fields(placed: list[Placed], describe: Describe) -> tuple[list[tuple[int, ...]], int]:
    """A `Work` of abi.h for each, and their query tokens in all."""
    works, tokens = [], 0
    for work, shard, length, live in placed:
        queries, q_heads, _ = work.q.shape
        new = abi.NO_ARRAY * 2 if work.k is None else describe(work.k) + describe(work.v)
        counts = queries, 0 if work.k is None else work.k.shape[0], work.later or 0, tokens * q_heads
        works.append((*shard.fields(length), live, *describe(work.q), *new, *counts))
        tokens += queries
    return works, tokens


def store_fields(shard: Shard, length: int, k: Tensor, v: Tensor, describe: Describe) -> tuple[int, ...]:
    """A `Work` of abi.h with no queries."""
    return *shard.fields(length), 0, *abi.NO_ARRAY, *describe(k), *describe(v), 0, k.shape[0], 0, 0


def finish_on_host(layout: Layout, states: int, q: Tensor, tokens: int, options: Options) -> tuple[Any, Any]:
    out, lse = cpu_kernels.finish(layout, states, tokens, q.shape[1])
    return from_host(q.like, out), from_host(q.like, lse, float32=True) if options.return_lse else None
