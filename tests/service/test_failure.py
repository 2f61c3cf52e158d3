"""Ranks that fail, freeze or are killed, and clients that give up."""

import itertools
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from processes import descendants, has_ended, rank_pids
from support import eventually, filled, refused, service, step_for, tokens_for

import treedecode

KILLS = int(os.environ.get("TREEDECODE_TEST_KILLS", 6))


def planted(method, rank, statement, backend="cpu.backend.CpuBackend"):
    """The arguments of a service in which one rank runs `statement` before a method of its backend."""
    module, name = backend.rsplit(".", 1)
    program = f"""
import time
from treedecode.engine.{module} import {name} as Backend
from treedecode.serve import app

def faulty(self, *arguments, method=Backend.{method}):
    if self.topology.rank == {rank}:
        {statement}
    return method(self, *arguments)

Backend.{method} = faulty
app()
"""
    return {"program": ("-c", program)}


@pytest.mark.parametrize(("rank", "method"), [(0, "run"), (1, "store"), (2, "run")])
def test_an_exception_on_any_rank_ends_the_job(tmp_path, rng, rank, method):
    faulty = service(tmp_path, 3, "--ranks-per-node=2", **planted(method, rank, "raise MemoryError('planted')"))

    def work(client):
        seq = filled(client, rng, 500)
        seq.decode(*step_for(rng, seq, 2))

    with faulty as (job, endpoint), treedecode.connect(endpoint) as client:
        with pytest.raises(treedecode.Unavailable):
            work(client)
        output = job.communicate(timeout=60)[0]
    assert job.returncode != 0
    assert f"rank {rank} failed, which ends the service: MemoryError('planted')" in output
    assert not endpoint.exists()


@pytest.mark.gpu
def test_a_cuda_error_ends_the_job(tmp_path, rng):
    kernel = 'extern "C" __global__ void fail() { assert(false); }'
    statement = f"import cupy; cupy.RawKernel({kernel!r}, 'fail')((1,), (1,), ())"
    faulty = service(tmp_path, 1, "--device=cuda", **planted("store", 0, statement, "cuda.backend.CudaBackend"))
    with faulty as (job, endpoint), treedecode.connect(endpoint) as client:
        with pytest.raises(treedecode.Unavailable):
            filled(client, rng, 500).read()
        assert "rank 0 failed, which ends the service: CUDA" in job.communicate(timeout=60)[0]
    assert not endpoint.exists()


@pytest.mark.parametrize("rank", [0, 2])
def test_a_frozen_rank_ends_the_job(tmp_path, rng, rank):
    with service(tmp_path, 3, "--rank-timeout=2") as (job, endpoint), treedecode.connect(endpoint) as client:
        seq, processes = filled(client, rng, 500), descendants(job.pid)
        os.kill(rank_pids(job.pid)[rank], signal.SIGSTOP)
        with pytest.raises(treedecode.Unavailable):
            seq.decode(*step_for(rng, seq, 2))
        assert f"rank {rank} has been silent for 2 s" in job.communicate(timeout=60)[0]
    eventually(lambda: all(map(has_ended, processes)))
    assert not endpoint.exists()


def test_long_honest_work_trips_neither_timeout(tmp_path, rng):
    slow = service(tmp_path, 3, "--rank-timeout=2", **planted("run", 1, "time.sleep(6)"))
    with slow as (_, endpoint), treedecode.connect(endpoint, timeout=2) as client:
        seq = filled(client, rng, 500)
        assert np.isfinite(seq.decode(*step_for(rng, seq, 2))).all()


def test_a_late_reply_reaches_nobody_and_a_retry_appends_once(tmp_path, rng):
    with service(tmp_path, 2) as (job, endpoint):
        leader = rank_pids(job.pid)[0]
        with treedecode.connect(endpoint, timeout=1) as client:
            seq = filled(client, rng, 10, name="retried")
            token = tokens_for(rng, seq, 1)
            os.kill(leader, signal.SIGSTOP)
            with refused(treedecode.Unavailable, naming="timeout"):
                seq.append(*token, at=10)
            os.kill(leader, signal.SIGCONT)
            with refused(treedecode.Unavailable, naming="connect again"):
                seq.length()
        with treedecode.connect(endpoint) as client:
            seq = client.open("retried")
            if seq.length() == 10:
                seq.append(*token, at=10)
            time.sleep(0.5)
            assert seq.length() == 11


def numbered(generation):
    return np.full((2, 3000, 2, 64), generation, np.float32)


def save_generations(client, completed):
    seq = client.create(kv_heads=2, head_dim=64, dtype="float32", layers=2)
    for generation in itertools.count(completed[-1] + 1):
        seq.truncate(0)
        for layer in range(2):
            seq.append(*numbered(generation), layer)
        seq.attend(np.ones((1, 2, 64)))
        seq.save("latest")
        completed.append(generation)


@pytest.mark.timeout(100 * KILLS)
def test_killing_a_rank_at_random_moments(tmp_path, rng):
    completed, shared_memory, killed_at = [0], set(Path("/dev/shm").glob("treedecode-*")), []

    def kill(pid):
        killed_at.append(time.monotonic())
        os.kill(pid, signal.SIGKILL)

    for _ in range(KILLS):
        with service(tmp_path, 3, "--state-dir=state", "--ranks-per-node=2") as (job, endpoint):
            processes, client = descendants(job.pid), treedecode.connect(endpoint)
            threading.Timer(rng.uniform(0.3, 1), kill, [int(rng.choice(rank_pids(job.pid)))]).start()
            with client, refused(treedecode.Unavailable, naming="lost|failed"):
                save_generations(client, completed)
            print(f"the client failed {time.monotonic() - killed_at[-1]:.3f} s after the kill")
            assert job.wait(60) != 0
        eventually(lambda: all(map(has_ended, processes)))  # noqa: B023
        assert not endpoint.exists()
        if completed[-1]:
            with treedecode.Engine(device="cpu", state_dir=tmp_path / "state") as engine:
                seq = engine.load("latest")
                (generation,) = np.unique([seq.read(0), seq.read(1)])
                assert (seq.length(0), seq.length(1)) == (3000, 3000)
                assert generation - completed[-1] in (0, 1)  # its reply may have been all that was missing
                completed.append(int(generation))
    assert completed[-1]
    # Another job on this machine has such a file for a moment as it starts.
    eventually(lambda: set(Path("/dev/shm").glob("treedecode-*")) <= shared_memory)


def test_a_stale_endpoint_file_is_recognised(tmp_path):
    with service(tmp_path, 1) as (_, endpoint):
        content = endpoint.read_bytes()
    eventually(lambda: not endpoint.exists())
    endpoint.write_bytes(content)
    with refused(treedecode.Unavailable, naming="is stale"):
        treedecode.connect(endpoint)
