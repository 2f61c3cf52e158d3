"""Finding a service, and sharing it."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, eventually, refused, step_for, tokens_for, used_bytes

import treedecode
from treedecode import reference


def test_ways_to_name_the_service(endpoint, monkeypatch):
    found = json.loads(endpoint.read_text())
    assert endpoint.stat().st_mode & 0o777 == 0o600
    address = f"{found['host']}:{found['port']}"
    with treedecode.connect(address, token=found["token"]) as client:
        assert client.names() == []
    with refused(treedecode.Unauthorized, naming="token is wrong"):
        treedecode.connect(address, token="guess")
    with refused(treedecode.Unauthorized, naming="needs the token"):
        treedecode.connect(address)
    monkeypatch.chdir(endpoint.parent)
    treedecode.connect().close()
    monkeypatch.setenv("TREEDECODE_ENDPOINT", "absent.json")
    with refused(treedecode.Unavailable, naming="absent.json"):
        treedecode.connect()


def test_a_loopback_service_on_another_node_is_sent_nothing(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        content = {"host": "127.0.0.1", "port": bystander.getsockname()[1], "node": "elsewhere", "token": "secret"}
        (tmp_path / "e.json").write_text(json.dumps(content))
        with refused(treedecode.Unavailable, naming="another node, elsewhere"):
            treedecode.connect(tmp_path / "e.json")
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()


def test_a_silent_service_times_out():
    with socket.create_server(("127.0.0.1", 0)) as mute, refused(treedecode.Unavailable, naming="timeout"):
        treedecode.connect(f"127.0.0.1:{mute.getsockname()[1]}", token="any", timeout=0.2)


def test_long_work_is_not_silence(endpoint, rng):
    with treedecode.connect(endpoint, timeout=1) as client:
        seq = client.create(kv_heads=1, head_dim=16, dtype="float32")
        seq.append(np.zeros((500_000, 1, 16)), np.ones((500_000, 1, 16)))
        assert seq.attend(np.ones((64, 64, 16))) == pytest.approx(1, rel=1e-4)


def test_only_named_sequences_outlive_their_client(endpoint, client, rng):
    with treedecode.connect(endpoint) as visitor:
        for name in (None, "kept"):
            seq = visitor.create(kv_heads=1, head_dim=8, dtype="float32", name=name)
            seq.append(*tokens_for(rng, seq, 300))
    with refused(treedecode.Unavailable, naming="closed"):
        seq.length()
    eventually(lambda: client.stats()["sequences"] == 1)
    assert client.open("kept").length() == 300
    client.open("kept").free()
    assert not any(used_bytes(client))


def test_many_clients_at_once_and_one_of_them_wrong(endpoint):
    def decode(seed):
        rng = np.random.default_rng(seed)
        with treedecode.connect(endpoint) as client:
            seq = client.create(kv_heads=2, head_dim=32, dtype="float32")
            q, k, v = step_for(rng, seq, 4, 150)
            steps = []
            for i in range(len(q)):
                if seed == 0:
                    with refused(naming="at="):
                        seq.decode(q[i : i + 1], k[i : i + 1], v[i : i + 1], at=i + 1)
                steps.append(seq.decode(q[i : i + 1], k[i : i + 1], v[i : i + 1], at=i))
        assert_close(np.concatenate(steps), reference.attention(q, k, v)[0], "float32")

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(decode, range(8)))


def test_large_appends_of_two_clients_do_not_mix(endpoint, client):
    seq = client.create(kv_heads=8, head_dim=128, dtype="float16", name="contended")

    def append(value):
        with treedecode.connect(endpoint) as writer:
            writer.open("contended").append(*np.full((2, 5000, 8, 128), value, np.float16))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(append, (1, 2)))
    assert sorted(np.unique(half).tolist() for half in np.split(seq.read()[1], 2)) == [[1], [2]]
    seq.free()
