"""The methods of `bench combine` on GPUs."""

from collections.abc import Callable

import cupy
import cupyx
import numpy as np
from cupy.cuda import runtime

from ...kernels import abi
from ..harness import OURS
from . import baselines, gpu_baselines
from .combine_case import ALL_REDUCES, CombineCase, Methods


def gpu_methods(inputs: CombineCase) -> tuple[Methods, Methods]:
    """Returns the methods that only merge, and those that do a whole step."""
    comm, tree, dim = inputs.comm, inputs.backend.groups.of[inputs.backend.own.shards], inputs.case.dim
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.use()
    q, states, out, lse = map(cupy.asarray, (inputs.q, inputs.states, inputs.out, inputs.lse))
    result = cupy.empty_like(out)
    output = result.data.ptr, 0, abi.DTYPE_CODES["float32"], dim
    host_states, host_result = cupyx.empty_like_pinned(inputs.states), cupyx.empty_like_pinned(inputs.out)
    states_address, result_address = host_states.ctypes.data, host_result.ctypes.data

    def copy(target: int, source: int, size: int) -> None:
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream.ptr)

    def waited(array: cupy.ndarray) -> cupy.ndarray:
        stream.synchronize()
        return array

    def deliver(merged: np.ndarray) -> cupy.ndarray:
        host_result[...] = merged
        copy(output[0], result_address, result.nbytes)
        return waited(result)

    def combine() -> cupy.ndarray:
        tree.merge(stream.ptr, *states.shape, output)
        return waited(result)

    def all_reduce_through_the_host() -> cupy.ndarray:
        copy(states_address, states.data.ptr, states.nbytes)
        stream.synchronize()
        return deliver(baselines.three_all_reduces(comm, host_states[None, :, :dim], host_states[None, :, dim].copy()))

    def graph_of(step: Callable[[], cupy.ndarray]) -> Callable[[], cupy.ndarray]:
        stream.begin_capture()
        recorded = step()
        graph = stream.end_capture()
        return lambda: (graph.launch(stream), waited(recorded))[1]

    copy(tree.states_address, states.data.ptr, states.nbytes)
    alone: Methods = {OURS: combine, f"{ALL_REDUCES}, MPI": all_reduce_through_the_host}
    whole: Methods = {OURS: lambda: waited(inputs.seq.attend(q))}
    topology = inputs.backend.topology
    if topology.nodes == 1:
        fork = inputs.seq.fork()  # Eager calls on a captured sequence would wait for the device.
        whole[f"{OURS}, in a graph"] = graph_of(lambda: fork.attend(q))
    nccl = gpu_baselines.Nccl(comm) if gpu_baselines.can_use_nccl(comm) else None
    if nccl:
        alone[f"{ALL_REDUCES}, NCCL"] = lambda: waited(nccl.three_all_reduces(out, lse))
        local = inputs.shards[0]
        whole[f"{ALL_REDUCES}, NCCL"] = lambda: waited(nccl.three_all_reduces(*baselines.attend_locally(local, q)))
    ring = gpu_baselines.Ring(comm, inputs.local_backend.memory.address, inputs.case.cache_bytes)
    return alone, whole | inputs.host_baselines(ring.transports(topology.nodes == 1, nccl), deliver)
