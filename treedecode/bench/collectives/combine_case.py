"""The inputs of `bench combine`, and the baselines that CPUs and GPUs have in common."""

from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from ... import Engine
from ...kernels import abi
from ..harness import Case, Workload, backend_of
from . import baselines

Methods = dict[str, Callable[[], Any]]
ALL_REDUCES = "three all-reduces"


class CombineCase:
    """Holds one cache twice: sharded by the tree's engine, and as a contiguous shard in each rank's local engine."""

    def __init__(self, comm: MPI.Comm, tree_engine: Engine, local_engine: Engine, case: Case) -> None:
        self.comm, self.case, self.work = comm, case, Workload(case, comm.size)
        self.backend, self.local_backend = backend_of(tree_engine), backend_of(local_engine)
        self.q, self.seq = self.work.q.astype(np.float32), self.work.filled(tree_engine, range(comm.size))
        self.shards = [self.work.filled(local_engine, [comm.rank]) for _ in range(3)]
        self.out, self.lse = baselines.attend_locally(self.shards[0], self.q)
        self.states = np.zeros((case.q_heads, case.dim + abi.STATE_TRAILER), np.float32)
        self.states[:, : case.dim], self.states[:, case.dim], self.states[:, case.dim + 1] = self.out[0], self.lse[0], 1

    def host_baselines(self, shifts: dict[str, baselines.Shift], deliver: Callable[[np.ndarray], Any]) -> Methods:
        """Returns whole steps that merge on the host. `deliver` puts a result on the device."""

        def merging(merge: Callable[..., np.ndarray]) -> Callable[[], Any]:
            return lambda: deliver(merge(self.comm, *baselines.attend_locally(self.shards[0], self.q)))

        def ring(shift: baselines.Shift) -> Callable[[], Any]:
            return lambda: deliver(baselines.ring_attention(shift, self.comm.size, self.shards, self.q))

        merges = {f"{name}, MPI": merging(merge) for name, merge in baselines.MERGES.items()}
        return merges | {f"ring of KV, {name}": ring(shift) for name, shift in shifts.items()}
