"""`bench combine`: the tree against the baselines, as a merge alone and as a whole step.

Every method ends with the output on each rank's device, and the host having waited for it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from .. import reference
from ..engine.engine import Engine
from ..kernels import abi
from ..kernels.cpu import attend as cpu_kernels
from . import baselines
from .cases import Case, checked_error
from .internals import backend_of
from .results import OURS, Row, median_microseconds

Methods = dict[str, Callable[[], Any]]
THREE = "three all-reduces"


class Setting:
    """One cache held twice: by the engine, and as a contiguous shard in each rank's engine of its own."""

    def __init__(self, comm: MPI.Comm, tree_engine: Engine, local_engine: Engine, case: Case) -> None:
        rng, tokens = np.random.default_rng(0), case.lengths[0]
        self.comm, self.case, self.backend, self.local_backend = (
            comm,
            case,
            *map(backend_of, (tree_engine, local_engine)),
        )
        self.q = case.random(rng, 1, case.q_heads).astype(np.float32)
        k, v = (case.random(rng, comm.size * tokens, case.kv_heads) for _ in "kv")
        self.expected = reference.attention(self.q, k, v)[0]
        self.seq = tree_engine.create(**case.geometry)
        self.seq.append(k, v)
        self.places = [local_engine.create(**case.geometry) for _ in range(3)]
        mine = slice(comm.rank * tokens, (comm.rank + 1) * tokens)
        for place in self.places:
            place.append(k[mine], v[mine])
        self.out, self.lse = self.attend_locally()
        self.states = np.zeros((case.q_heads, case.dim + abi.STATE_TRAILER), np.float32)
        self.states[:, : case.dim], self.states[:, case.dim], self.states[:, case.dim + 1] = self.out[0], self.lse[0], 1

    def attend_locally(self) -> baselines.Local:
        """With host queries a GPU kernel writes straight into host memory, which spares the baselines a copy."""
        return baselines.attend_locally(self.places[0], self.q)

    def steps_through_the_host(self, links: list[baselines.Link], deliver: Callable[[np.ndarray], Any]) -> Methods:
        def ring(link: baselines.Link) -> Callable[[], Any]:
            return lambda: deliver(baselines.ring_of_shards(link, self.comm.size, self.places, self.q))

        return {
            f"{THREE}, MPI": lambda: deliver(baselines.three_all_reduces(self.comm, *self.attend_locally())),
            "ring of states, MPI": lambda: deliver(baselines.ring_of_states(self.comm, *self.attend_locally())),
            **{f"ring of KV, {link.name}": ring(link) for link in links},
        }

    def time(self, name: str, methods: Methods, repeats: int) -> list[Row]:
        rows = []
        for method, call in methods.items():
            result = call()
            error = checked_error(method, result.get() if hasattr(result, "get") else result, self.expected, "bfloat16")
            self.comm.Barrier()
            rows.append(Row(name, method, self.comm.allreduce(median_microseconds(call, repeats), MPI.MAX), error))
        return rows


def measure(comm: MPI.Comm, tokens: int, repeats: int, flags: dict[str, Any]) -> tuple[list[Row], dict[str, Any]]:
    """Returns the rows and the engine's stats."""
    case = Case((tokens,))
    with Engine(comm, cache_size=2 * case.cache_bytes, **flags) as engine:
        backend = backend_of(engine)
        with _local_engine(backend, 3 * case.cache_bytes) as local:
            setting = Setting(comm, engine, local, case)
            if engine.device == "cpu":
                alone, whole = _cpu_methods(setting)
            else:
                from .gpu_combine import gpu_methods

                alone, whole = gpu_methods(setting)
            rows = setting.time("combine alone", alone, repeats) + setting.time("whole step", whole, repeats)
            comm.Barrier()  # a neighbour may still be reading this rank's pool
        return rows, engine.stats()


def _local_engine(backend: Any, cache_size: int) -> Engine:
    if backend.device == "cpu":
        return Engine(MPI.COMM_SELF, device="cpu", threads=backend.threads, cache_size=cache_size)
    return Engine(MPI.COMM_SELF, device=backend.device, cache_size=cache_size)


def _cpu_methods(setting: Setting) -> tuple[Methods, Methods]:
    tree, layout, states = setting.backend.tree, setting.seq._geometry.layout, setting.states

    def combine() -> np.ndarray:
        tree.slot[: states.size] = states.ravel()
        tree.combine(*states.shape)
        return cpu_kernels.finish(layout, tree.result_address, 1, len(states))[0]

    alone: Methods = {
        OURS: combine,
        f"{THREE}, MPI": lambda: baselines.three_all_reduces(setting.comm, setting.out, setting.lse),
    }
    link = baselines.MpiLink(setting.comm, list(setting.local_backend.blocks.reshape(3, -1)))
    return alone, {OURS: lambda: setting.seq.attend(setting.q), **setting.steps_through_the_host([link], lambda x: x)}
