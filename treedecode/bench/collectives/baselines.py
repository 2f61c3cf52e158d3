"""Other ways to join the ranks' attention. Each computes locally with treedecode's own kernel.

A local result is an output and its log-sum-exp, as these methods get them from FlashAttention.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from ... import Sequence

LocalResult = tuple[np.ndarray, np.ndarray]
# A rank has three shard buffers, and the first holds its own shard. A shift starts to move one buffer's shard into a
# buffer of the next rank, and returns a function that waits for the move.
Shift = Callable[[int, int], Callable[[], object]]


def attend_locally(seq: Sequence, q: Any) -> LocalResult:
    """With host queries a GPU kernel writes straight into host memory, which spares the baselines a copy."""
    return seq.attend(q, causal=False, return_lse=True)


def merged(outs: np.ndarray, lses: np.ndarray) -> np.ndarray:
    weights = np.exp(lses - lses.max(axis=0))
    return np.einsum("rthd,rth->thd", outs, weights / weights.sum(axis=0))


def three_all_reduces(comm: MPI.Comm, out: np.ndarray, lse: np.ndarray) -> np.ndarray:
    """Reduces the maximum, the numerator and the denominator, as Algorithm 3 of the Tree Attention paper does."""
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


def mpi_shift(comm: MPI.Comm, buffers: list[np.ndarray], source: int, target: int) -> Callable[[], object]:
    requests = [
        comm.Irecv(buffers[target].view(np.uint64), (comm.rank - 1) % comm.size),
        comm.Isend(buffers[source].view(np.uint64), (comm.rank + 1) % comm.size),
    ]
    return lambda: MPI.Request.Waitall(requests)


def ring_attention(shift: Shift, ranks: int, shards: list[Sequence], q: np.ndarray) -> np.ndarray:
    """Every shard visits every rank. The next shard travels while this one is attended to."""
    results, here = [], 0
    for hop in range(ranks - 1):
        following = 1 + hop % 2
        wait = shift(here, following)
        results.append(attend_locally(shards[here], q))
        wait()
        here = following
    results.append(attend_locally(shards[here], q))
    return merged(*map(np.array, zip(*results, strict=True)))


MERGES = {"three all-reduces": three_all_reduces, "ring of states": ring_of_states}
