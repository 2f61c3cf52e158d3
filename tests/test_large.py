"""Sizes at which 32-bit offsets and message limits give way, and at which memory that grows would show."""

import sys

import numpy as np
import pytest
from support import DEVICES, run

import treedecode
from treedecode.engine.resources import free_host_memory


def needs_gib(count, device="cpu"):
    if device == "cpu" and free_host_memory() < count << 30:
        pytest.skip(f"needs {count} GiB of free memory")


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_offsets_beyond_32_bits(device):
    needs_gib(10, device)
    with treedecode.Engine(device=device, cache_size="8.1GiB") as engine:
        seq = engine.create(kv_heads=8, head_dim=128, dtype="float16")
        zeros = np.broadcast_to(np.zeros((8, 128), np.float16), (1 << 21, 8, 128))
        seq.append(zeros, zeros)
        first = np.tile(np.eye(128)[0], (1, 8, 1))
        assert seq.decode(first, 100 * first, np.full((1, 8, 128), 5.0), scale=1) == pytest.approx(5)


@pytest.mark.slow
def test_one_append_above_2_gib():
    needs_gib(4)
    tokens = 270_000
    with treedecode.spawn(2, device="cpu", cache_size="1.1GiB") as store:
        seq = store.create(kv_heads=8, head_dim=128, dtype="float32")
        v = np.broadcast_to(np.arange(tokens, dtype=np.float32)[:, None, None], (tokens, 8, 128))
        seq.append(np.broadcast_to(np.float32(0), v.shape), v)
        assert seq.attend(np.zeros((1, 8, 128))) == pytest.approx((tokens - 1) / 2, rel=1e-4)


def test_a_rank_touches_its_shard_and_a_bounded_workspace():
    program = """
import resource, numpy as np, treedecode
seq = treedecode.Engine(device="cpu", cache_size="2GiB").create(kv_heads=8, head_dim=128, dtype="bfloat16")
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
ones = np.broadcast_to(np.float32(1), (131072, 8, 128))
seq.append(ones, ones)
seq.attend(np.ones((16, 32, 128)))
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
"""
    shard_mib = 512
    assert int(run([sys.executable, "-c", program]).split()[-1]) < shard_mib + 48
