"""GPU ranks fill first, then pages spill to CPU ranks. Without a GPU, CPU ranks stand in for the first kind."""

import contextlib

import pytest
from layouts import exercise
from support import DEVICES, ROOT, assert_exact, contents, filled, grow, refused, run, service, step_for, used_bytes

import treedecode
from treedecode.service import launcher

WITHOUT_GPUS = "from treedecode.engine import startup; startup._uses_gpus = lambda *_: False\n"
SERVE = "from treedecode.serve import app; app()"
SHAPE = {"kv_heads": 4, "head_dim": 64, "dtype": "float16"}  # 1 KiB a token


@contextlib.contextmanager
def mixed(directory, device, ranks, *flags):
    program = "-c", WITHOUT_GPUS * (device == "cpu") + SERVE
    flags = "--device=auto", "--cache-size=4MiB", *flags
    with service(directory, ranks, *flags, program=program) as (_, endpoint), treedecode.connect(endpoint) as store:
        yield store


@pytest.mark.parametrize("device", DEVICES)
def test_a_cache_outgrows_the_gpu(device, tmp_path, rng):
    with mixed(tmp_path, device, 4, "--cpu-ranks=3", "--state-dir=state") as store:
        assert [rank["device"] for rank in store.stats()["ranks"]] == [device.replace("cuda", "cuda:0"), *["cpu"] * 3]
        seq = filled(store, rng, 1500, layers=2, **SHAPE)
        step = step_for(rng, seq, 8)
        assert_exact(seq, step[0], seq.decode(*step))
        assert used_bytes(store)[1:] == [0, 0, 0]
        grow(seq, rng, 4000)
        assert used_bytes(store)[0] > 0.9 * (4 << 20)
        assert min(used_bytes(store)[1:]) > 2 << 20
        for layer in range(2):
            assert_exact(seq, step[0], seq.decode(*step, layer), layer)
        held = contents(seq)
        with refused(treedecode.CacheFull, naming="full"):
            grow(seq, rng, 9000)
        assert contents(seq) == held
        seq.save("spilt")
        seq.truncate(100)
        grow(seq, rng, 1000)
        assert used_bytes(store)[1:] == [0, 0, 0]
        seq.free()
        seq = store.load("spilt")
        assert contents(seq) == held
        seq.free()
        exercise(store)
        with refused(naming="cpu_ranks"):
            store.create(**SHAPE, reproducible=True)
    with treedecode.Engine(device="cpu", state_dir=tmp_path / "state") as engine:
        assert contents(engine.load("spilt")) == held


@pytest.mark.parametrize("device", DEVICES)
def test_with_nodes_and_head_groups(device, tmp_path):
    with mixed(tmp_path, device, 6, "--cpu-ranks=2", "--ranks-per-node=3", "--head-groups=2") as store:
        exercise(store, 12_000)


@pytest.mark.parametrize("device", DEVICES)
def test_an_engine_gives_all_its_ranks_the_same_bits(device, request):
    program = """
import treedecode
from layouts import exercise
from mpi4py import MPI
with treedecode.Engine(cpu_ranks=1, cache_size="4MiB") as engine:
    results = MPI.COMM_WORLD.allgather(exercise(engine))
assert results == [results[0]] * 3
"""
    paths = f"import sys; sys.path += {[str(path) for path in request.path.parents[:2]]}\n"
    run(launcher.mpirun(3, "-m", "mpi4py", "-c", paths + WITHOUT_GPUS * (device == "cpu") + program))


def test_counts_that_cannot_work():
    for flags in ({"cpu_ranks": 1}, {"cpu_ranks": -1}, {"cpu_ranks": 1, "device": "cpu"}):
        with refused(naming="cpu_ranks"):
            treedecode.Engine(**flags)


def test_a_planned_step_of_layers_that_have_spilled():
    program = """
import numpy as np, treedecode
from batches import Batch
with treedecode.Engine(device="cuda", cpu_ranks=1, cache_size="4MiB") as engine:
    batch = Batch(engine, np.random.default_rng(0), [1], 2, kv_heads=2, head_dim=128, dtype="float16", layers=2)
    batch.join(0, 2500)
    with batch.step.plan(batch.seqs):
        for layer in range(2):
            inputs = batch.inputs(layer)
            batch.check(layer, inputs, batch.step.run(*inputs, layer))
    assert all(rank["used_bytes"] for rank in engine.stats()["ranks"])
"""
    run(launcher.mpirun(2, "-c", WITHOUT_GPUS + program), ROOT / "tests")
