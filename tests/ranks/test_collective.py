"""What only an engine on several ranks can get wrong. test_under_mpirun.py starts these."""

import time

import numpy as np
import pytest
from support import DEVICES, assert_exact, barrier, refused, step_for, tokens_for

import treedecode
from treedecode.comm.world import world

pytestmark = pytest.mark.mpi


@pytest.fixture
def comm():
    return world()


@pytest.fixture
def several(comm):
    if comm.size == 1:
        pytest.skip("needs two ranks")
    return comm


@pytest.fixture(params=DEVICES)
def flags(request, world_flags):
    return world_flags(request.param)


def test_every_rank_gets_the_same_bits_however_late(comm, flags, rng):
    delays = np.random.default_rng(comm.rank)
    with treedecode.Engine(**flags) as engine:
        seq = engine.create(kv_heads=2, head_dim=64, dtype="float32")
        seq.append(*tokens_for(rng, seq, 500))
        results = []
        for _ in range(200):
            time.sleep(delays.choice([0, 0, 0, 1e-4, 5e-3]))
            q, k, v = step_for(rng, seq, 4)
            results.append(seq.decode(q, k, v))
        assert_exact(seq, q, results[-1])
    assert len(set(comm.allgather(np.array(results).tobytes()))) == 1


def test_nodes_are_those_asked_for(comm, flags):
    with treedecode.Engine(**flags) as engine:
        nodes = [rank["node"] for rank in engine.stats()["ranks"]]
    assert nodes == [rank // (flags["ranks_per_node"] or comm.size) for rank in range(comm.size)]


def test_engines_on_parts_of_the_world(comm, flags):
    part, rng = comm.Split(comm.rank % 2), np.random.default_rng(comm.rank % 2)
    with treedecode.Engine(part, **flags) as engine:
        seq = engine.create(kv_heads=1, head_dim=16, dtype="float32")
        q, k, v = step_for(rng, seq, 2, 400)
        assert_exact(seq, q, seq.decode(q, k, v))
        assert len(engine.stats()["ranks"]) == part.size
    part.Free()


def test_the_smallest_cache_decides_for_all(several, flags, rng):
    with treedecode.Engine(**flags | {"cache_size": "1MiB" if several.rank == 1 else "64MiB"}) as engine:
        seq = engine.create(kv_heads=1, head_dim=128, dtype="float32")
        seq.append(*tokens_for(rng, seq, 1024 * several.size))
        seq.append(*tokens_for(rng, seq, 64))
        with refused(treedecode.CacheFull, naming="rank 1"):
            seq.decode(*step_for(rng, seq, 1))
        assert seq.length() == 1024 * several.size + 64


def test_ranks_that_make_different_calls_are_told(several, flags, rng):
    with treedecode.Engine(**flags | {"ranks_per_node": None}) as engine:
        seq = engine.create(kv_heads=1, head_dim=16, dtype="float32")
        q, k, v = step_for(rng, seq, 1)
        seq.append(k, v)
        with refused(treedecode.Unavailable, naming="different calls"):
            seq.attend(q, scale=1 + (several.rank == 1))
        with refused(treedecode.Unavailable, naming="lost"):
            seq.length()
        barrier(several)


def test_a_rank_that_stays_away_causes_no_hang(several, flags, rng):
    barrier(several)
    with treedecode.Engine(**flags | {"ranks_per_node": None, "rank_timeout": 5}) as engine:
        seq = engine.create(kv_heads=1, head_dim=16, dtype="float32")
        q, k, v = step_for(rng, seq, 1)
        seq.append(k, v)
        if several.rank != 1:
            with refused(treedecode.Unavailable, naming="rank_timeout"):
                seq.attend(q)
        barrier(several)


def test_flags_must_agree(several):
    with refused(naming="ranks must agree"):
        treedecode.Engine(device="cpu", ranks_per_node=1 + (several.rank == 1))
