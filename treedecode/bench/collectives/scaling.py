"""`bench scaling`: a step on more and more CPU ranks of one thread each, for every way to split and merge it."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
from mpi4py import MPI

from ... import Engine
from ...comm.topology import sleep_until_all_arrive
from ...kernels.abi import PAGE_TOKENS
from ..harness import OURS, Case, Row, Workload, backend_of
from ..harness.processes import network_bytes, watch_peak_memory
from . import baselines

HEAD_SPLIT, RING_OF_KV = "head split", "ring of KV"
Step = Callable[[], np.ndarray]


def measure(world: MPI.Intracomm, tokens: int, repeats: int) -> Iterator[Row]:
    """Strong scaling always has `tokens` in all, and weak scaling only with every rank. Rank 0 gets every row."""
    for count in sorted({*(1 << power for power in range(world.size.bit_length())), world.size}):
        if comm := world.Split(0 if world.rank < count else MPI.UNDEFINED):
            assert isinstance(comm, MPI.Intracomm)
            for name, sharers in (("strong", count), ("weak", world.size)):
                work = Workload(Case((tokens // sharers // PAGE_TOKENS * PAGE_TOKENS,)), count)
                head_split = [HEAD_SPLIT] if math.gcd(count, work.case.kv_heads) > 1 else []
                for method in (OURS, *head_split, *baselines.MERGES, RING_OF_KV):
                    yield _measured(comm, work, name, method, repeats)
            comm.Free()
        sleep_until_all_arrive(world)  # A failure aborts the idle ranks.


def _measured(comm: MPI.Intracomm, work: Workload, name: str, method: str, repeats: int) -> Row:
    """Time, memory and traffic are those of the rank with the most."""
    peak, calls, hosts = watch_peak_memory(), itertools.count(), len(set(comm.allgather(MPI.Get_processor_name())))
    with (_tree if method in (OURS, HEAD_SPLIT) else _baseline)(comm, work, method) as step:
        step()  # MPI connects on first use.
        comm.Barrier()
        sent = network_bytes()
        time, error = work.time(method, lambda: (next(calls), step())[1], repeats)
        comm.Barrier()
        sent = (network_bytes() - sent) // next(calls)
    time, sent, memory = (comm.allreduce(figure, MPI.MAX) for figure in (time, sent, peak()))
    note = f"{work.case.lengths[0]} tokens per rank; {hosts} host(s)"
    return Row(name, method, time, error, note, comm.size, sent_bytes=sent if hosts > 1 else None, peak_bytes=memory)


@contextlib.contextmanager
def _tree(comm: MPI.Intracomm, work: Workload, method: str) -> Iterator[Step]:
    groups = math.gcd(comm.size, work.case.kv_heads) if method == HEAD_SPLIT else 1
    with Engine(comm, device="cpu", threads=1, head_groups=groups, cache_size=2 * work.case.cache_bytes) as engine:
        seq = work.filled(engine, range(comm.size))
        yield lambda: seq.attend(work.q)


@contextlib.contextmanager
def _baseline(comm: MPI.Intracomm, work: Workload, method: str) -> Iterator[Step]:
    copies, q = min(comm.size, 3) if method == RING_OF_KV else 1, work.q.astype(np.float32)
    with Engine(MPI.COMM_SELF, device="cpu", threads=1, cache_size=copies * work.case.cache_bytes) as engine:
        shards = [work.filled(engine, [comm.rank]) for _ in range(copies)]
        if method == RING_OF_KV:
            shift = functools.partial(
                baselines.mpi_shift, comm, list(backend_of(engine).memory.blocks.reshape(copies, -1))
            )
            yield lambda: baselines.ring_attention(shift, comm.size, shards, q)
        else:
            yield lambda: baselines.MERGES[method](comm, *baselines.attend_locally(shards[0], q))
