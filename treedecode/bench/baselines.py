"""Other ways to join the ranks' attention. Each computes locally with treedecode's own kernel.

A local result is an output and its log-sum-exp, as these methods get them from FlashAttention.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from mpi4py import MPI

from ..api.sequence import Sequence

Local = tuple[np.ndarray, np.ndarray]


def attend_locally(seq: Sequence, q: Any) -> Local:
    return seq.attend(q, causal=False, return_lse=True)


def merged(outs: np.ndarray, lses: np.ndarray) -> np.ndarray:
    weights = np.exp(lses - lses.max(axis=0))
    return np.einsum("rthd,rth->thd", outs, weights / weights.sum(axis=0))


def three_all_reduces(comm: MPI.Comm, out: np.ndarray, lse: np.ndarray) -> np.ndarray:
    """Algorithm 3 of the Tree Attention paper: the maximum, then the numerator, then the denominator."""
    largest = np.empty_like(lse)
    comm.Allreduce(lse, largest, MPI.MAX)
    denominator = np.exp(lse - largest)[..., None]
    numerator = out * denominator
    comm.Allreduce(MPI.IN_PLACE, numerator)
    comm.Allreduce(MPI.IN_PLACE, denominator)
    numerator /= denominator
    return numerator


def ring_of_states(comm: MPI.Comm, out: np.ndarray, lse: np.ndarray) -> np.ndarray:
    states = np.empty((comm.size, *lse.shape, out.shape[2] + 1), np.float32)
    states[0, ..., :-1], states[0, ..., -1] = out, lse
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for hop in range(1, comm.size):
        comm.Sendrecv(states[hop - 1], right, recvbuf=states[hop], source=left)
    return merged(states[..., :-1], states[..., -1])


class Link(Protocol):
    """Moves whole shards to the next rank. Each rank has three places for one: its own shard's, and two buffers."""

    name: str

    def shift(self, source: int, target: int) -> Callable[[], object]:
        """Starts the move, and returns a function that waits for it."""


class MpiLink:
    name = "MPI"

    def __init__(self, comm: MPI.Comm, places: list[np.ndarray]) -> None:
        self._comm, self._places = comm, places

    def shift(self, source: int, target: int) -> Callable[[], object]:
        comm = self._comm
        requests = [
            comm.Irecv(self._places[target].view(np.uint64), (comm.rank - 1) % comm.size),
            comm.Isend(self._places[source].view(np.uint64), (comm.rank + 1) % comm.size),
        ]
        return lambda: MPI.Request.Waitall(requests)


def ring_of_shards(link: Link, ranks: int, places: list[Sequence], q: np.ndarray) -> np.ndarray:
    """Ring Attention: every shard visits every rank, and the next one travels while this one is attended to."""
    results, here = [], 0
    for hop in range(ranks - 1):
        following = 1 + hop % 2
        wait = link.shift(here, following)
        results.append(attend_locally(places[here], q))
        wait()
        here = following
    results.append(attend_locally(places[here], q))
    return merged(*map(np.array, zip(*results, strict=True)))
