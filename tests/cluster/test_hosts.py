"""A service on hosts that share nothing but their links."""

import contextlib
import json
import subprocess
import sys
import time

import pytest
from support import assert_exact, eventually, filled, grow, refused, started, step_for

import treedecode
from treedecode.service import launcher

STEPS, STATE_BYTES = 100, 32 * 132 * 4


@contextlib.contextmanager
def served(directory, hosts, per_host, *flags):
    names, endpoint = ",".join(f"n{host + 1}:{per_host}" for host in range(hosts)), directory / "endpoint.json"
    serve = "-m", "treedecode.serve", "--device=cpu", "--host=10.77.0.1", f"--endpoint-file={endpoint}", *flags
    command = launcher.mpirun(1)[0], "-hosts", names, "-n", hosts * per_host, sys.executable, *serve
    with started(command) as child:
        eventually(lambda: endpoint.exists() or child.poll() is not None, 120)
        with treedecode.connect(endpoint) as store:
            yield store
    eventually(lambda: not endpoint.exists())


def bytes_from(host):
    (link,) = json.loads(subprocess.check_output(["ip", "-json", "-stats", "link", "show", f"to-{host}"]))
    return link["stats64"]["rx"]["bytes"]


@pytest.mark.parametrize(
    ("hosts", "rounds"),
    [pytest.param(2, 1, marks=pytest.mark.cluster()), pytest.param(4, 2, marks=pytest.mark.cluster("--hosts", "4"))],
)
def test_a_step_sends_one_state_a_round_whatever_the_length_and_the_ranks(tmp_path, rng, hosts, rounds):
    for per_host in (1, 2):
        with served(tmp_path, hosts, per_host) as store:
            assert len({rank["host"] for rank in store.stats()["ranks"]}) == store.stats()["nodes"] == hosts
            seq = filled(store, rng, 0, kv_heads=2, head_dim=128, dtype="float16")
            for more in (100, 10_000):
                grow(seq, rng, more)
                q, k, v = step_for(rng, seq, 32)
                assert_exact(seq, q, seq.decode(q, k, v))
                before = bytes_from(f"n{hosts}")  # which passes no request on
                for _ in range(STEPS):
                    seq.decode(q, k, v)
                assert 1 <= (bytes_from(f"n{hosts}") - before) / (STEPS * rounds * STATE_BYTES) < 1.1


@pytest.mark.cluster
def test_a_cut_link(tmp_path, rng):
    with served(tmp_path, 2, 1, "--rank-timeout=2") as store:
        seq = filled(store, rng, 200)
        subprocess.run(["ip", "link", "set", "to-n2", "down"], check=True)
        start = time.monotonic()
        with refused(treedecode.Unavailable, naming="lost|failed"):
            seq.decode(*step_for(rng, seq, 2))
        assert time.monotonic() - start < 50  # the client's own timeout is 60 s
