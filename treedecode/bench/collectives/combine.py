"""`bench combine`: the tree against the baselines, as a merge alone and as a whole step.

Every method ends with the output on each rank's device, and the host having waited for it.
"""

import functools
from typing import Any

import numpy as np
from mpi4py import MPI

from ... import Engine
from ...kernels.cpu import attend as cpu_kernels
from ..harness import OURS, Case, Row, backend_of, median_microseconds
from ..harness.processes import describe_ranks
from . import baselines
from .combine_case import ALL_REDUCES, CombineCase, Methods


def measure(comm: MPI.Comm, tokens: int, repeats: int, flags: dict[str, Any]) -> tuple[list[Row], str]:
    case = Case((tokens,))
    with Engine(comm, cache_size=2 * case.cache_bytes, **flags) as engine:
        threads = {"threads": backend_of(engine).threads} if engine.device == "cpu" else {}
        with Engine(MPI.COMM_SELF, device=engine.device, cache_size=3 * case.cache_bytes, **threads) as local:
            inputs = CombineCase(comm, engine, local, case)
            if engine.device == "cpu":
                alone, whole = _cpu_methods(inputs)
            else:
                from .gpu_combine import gpu_methods

                alone, whole = gpu_methods(inputs)
            rows = _time(inputs, "combine alone", alone, repeats) + _time(inputs, "whole step", whole, repeats)
            comm.Barrier()  # A neighbour may still be reading this rank's pool.
        return rows, f"{describe_ranks(engine)}; {tokens} tokens per rank; combine {engine.stats()['combine']}"


def _time(inputs: CombineCase, name: str, methods: Methods, repeats: int) -> list[Row]:
    rows = []
    for method, call in methods.items():
        result = call()
        error = inputs.work.error(method, result.get() if hasattr(result, "get") else result)
        inputs.comm.Barrier()
        rows.append(Row(name, method, inputs.comm.allreduce(median_microseconds(call, repeats), MPI.MAX), error))
    return rows


def _cpu_methods(inputs: CombineCase) -> tuple[Methods, Methods]:
    tree, layout, states = inputs.backend.own.shards, inputs.seq._geometry.shapes[0].layout, inputs.states

    def combine() -> np.ndarray:
        tree.slot[: states.size] = states.ravel()
        tree.merge(*states.shape)
        return cpu_kernels.finish(layout, tree.result_address, 1, len(states))[0]

    alone: Methods = {
        OURS: combine,
        f"{ALL_REDUCES}, MPI": lambda: baselines.three_all_reduces(inputs.comm, inputs.out, inputs.lse),
    }
    shift = functools.partial(baselines.mpi_shift, inputs.comm, list(inputs.local_backend.memory.blocks.reshape(3, -1)))
    return alone, {OURS: lambda: inputs.seq.attend(inputs.q), **inputs.host_baselines({"MPI": shift}, lambda x: x)}
