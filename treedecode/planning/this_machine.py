"""Measures a profile of the machine or the MPI job that this runs on, which takes a second or two."""

import dataclasses
import importlib
from typing import TYPE_CHECKING, Any

from ..comm.world import launched_ranks, load_mpi
from ..diagnosis import speed
from ..engine import resources
from ..engine.engine import Engine, rank_of
from ..errors import InvalidRequest
from . import profile

if TYPE_CHECKING:
    from ..comm.topology import Topology


def measure() -> profile.Profile:
    """Plans for a rank on each GPU, or for one rank on all the cores.

    The costs that only a whole model or several ranks would show are taken from a shipped profile.
    """
    if launched_ranks() > 1:
        raise InvalidRequest("plan measures this machine as a single process: run it without mpirun or srun")
    with Engine(cache_size=speed.CACHE_BYTES) as engine:
        return _of_one_rank(engine)


def measure_job(topology: "Topology", device: str) -> profile.Profile:
    """All ranks measure at once, since they share the memory's bandwidth, and all get the slowest figures.

    Every node has the same number of ranks. The exchanges between a node's GPUs are taken from a shipped profile,
    because a call from the host takes far longer than they do in a CUDA graph.
    """
    with Engine(topology.comm, device=device, cache_size=speed.CACHE_BYTES) as engine:
        on_gpu, backend = engine.device != "cpu", rank_of(engine).backend
        own: dict[str, Any] = {"device": engine.device, "threads": None if on_gpu else backend.threads}
        sharers = backend.sharers if on_gpu else topology.host.size
    with Engine(load_mpi().COMM_SELF, cache_size=speed.CACHE_BYTES, **own) as engine:
        mine = _of_one_rank(engine)
    rates = {name: getattr(mine, name) for name in ("read_gb_per_s", "attention_tflops", "matmul_tflops")}
    times, rates["memory"] = {"step_microseconds": mine.step_microseconds}, mine.memory // sharers
    if not on_gpu and topology.node.size > 1:
        with Engine(topology.node, cache_size=speed.CACHE_BYTES, **own) as engine:
            times["node_microseconds"], rates["node_gb_per_s"] = speed.measure_combine(engine)
    if network := speed.measure_network(topology):
        times["network_microseconds"], rates["network_gb_per_s"] = network
    slowest: dict[str, Any] = {}
    for figures, worst in ((rates, min), (times, max)):
        found = topology.gather(figures)
        slowest |= {name: worst(theirs[name] for theirs in found if name in theirs) for name in found[0]}
    sbatch = "sbatch -N {nodes} --ntasks-per-node={per_node}" + " --gres=gpu:{per_node}" * on_gpu
    sizes: dict[str, Any] = {"nodes": topology.nodes, "ranks_per_node": topology.node.size}
    return dataclasses.replace(mine, sbatch=f"{sbatch} launch/slurm.sbatch", **sizes, **slowest)


def _of_one_rank(engine: Engine) -> profile.Profile:
    on_gpu, (rank,) = engine.device != "cpu", engine.stats()["ranks"]
    arrays = importlib.import_module("cupy" if on_gpu else "numpy")
    attention_tflops, matmul_tflops = _tflops(engine, arrays, on_gpu)
    decode = speed.measure_device(engine)
    return dataclasses.replace(
        profile.load("bridges2-h100" if on_gpu else "local"),
        description=f"this machine ({rank['description']})",
        sbatch="mpirun -n {ranks} treedecode" if on_gpu else "treedecode",  # Open MPI would bind one rank to one core.
        nodes=1,
        ranks_per_node=arrays.cuda.runtime.getDeviceCount() if on_gpu else 1,
        whole_nodes=False,
        shared_ranks=0,
        shared_sbatch="",
        memory=arrays.cuda.runtime.memGetInfo()[0] if on_gpu else resources.free_host_memory(),
        dtype="float16" if on_gpu and int(arrays.cuda.Device().compute_capability) < 80 else "auto",
        read_gb_per_s=decode.gb_per_s,
        step_microseconds=decode.microseconds,
        attention_tflops=attention_tflops,
        matmul_tflops=matmul_tflops,
    )


def _tflops(engine: Engine, arrays: Any, on_gpu: bool) -> tuple[float, float]:
    """Returns the speed of a causal prefill, and that of a matrix product."""
    size, dim = 8192 if on_gpu else 1024, speed.HEAD_DIM
    q, k = (arrays.ones((size, heads, dim), "float16") for heads in (speed.Q_HEADS, speed.KV_HEADS))
    matrix, seq = arrays.ones((size, size), "float16" if on_gpu else "float32"), engine.create(**speed.SHAPE)
    seq.append(k, k)
    # Reading one number of the result waits for the GPU.
    attention = speed.median_seconds(lambda: float(seq.attend(q)[0, 0, 0]), 3)
    matmul = speed.median_seconds(lambda: float((matrix @ matrix)[0, 0]), 3)
    seq.free()
    return 2 * size**2 * speed.Q_HEADS * dim / attention / 1e12, 2 * size**3 / matmul / 1e12
