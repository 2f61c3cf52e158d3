"""The memory that the service holds for its clients is bounded across all of them."""

import contextlib
import re
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import service
from wire import Wire, frame

import treedecode
from treedecode.service.server.budget import BUDGET_BYTES
from treedecode.service.server.loop import STALLED_BUDGET_SECONDS

GEOMETRY = {"kv_heads": 1, "head_dim": 128, "dtype": "float32"}
TOKENS = np.ones((8192, 1, 128), np.float32)  # As keys and values, they fill a frame of 8 MiB.
CLIENTS = 5 * BUDGET_BYTES // (4 * TOKENS.nbytes)  # Their frames take two and a half budgets.


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    with service(tmp_path_factory.mktemp("service"), 1, "--cache-size=256MiB") as (_, endpoint):
        yield endpoint


@pytest.fixture
def shared(client):
    seq = client.create(**GEOMETRY, name="shared")
    seq.append(TOKENS, TOKENS)
    yield seq
    seq.free()


@pytest.fixture
def wires(endpoint, shared):
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(endpoint)) for _ in range(CLIENTS)]
        for wire in wires:
            wire.call(wire.hello)
            wire.target = {"sequences": [wire.call({"op": "open", "name": "shared"})["sequence"]], "layer": 0}
        yield wires


@contextlib.contextmanager
def within_the_budget(client):
    process = Path(f"/proc/{client.stats()['ranks'][0]['pid']}")

    def memory(field):
        return int(re.search(rf"{field}:\s+(\d+) kB", (process / "status").read_text())[1]) << 10

    before, samples = memory("VmRSS"), []

    def watch():
        while not samples or watching:
            samples.append(memory("VmRSS"))
            time.sleep(0.02)

    with ThreadPoolExecutor(1) as thread:
        watching = True
        thread.submit(watch)
        try:
            yield
        finally:
            watching = False
    assert max(samples) - before < 1.5 * BUDGET_BYTES


def test_clients_that_stall_in_a_request(endpoint, client, wires):
    unfinished = frame({"op": "append", **wires[0].target}, TOKENS, TOKENS)[:-1]
    with within_the_budget(client), ThreadPoolExecutor(CLIENTS) as threads:
        list(threads.map(lambda wire: wire.socket.sendall(unfinished[: 1 << 16]), wires))
        sending = [threads.submit(wire.socket.sendall, unfinished[1 << 16 :]) for wire in wires]
        with treedecode.connect(endpoint, timeout=1.5) as patient:  # It waits for longer, and gets heartbeats.
            seq = patient.create(**GEOMETRY)
            seq.append(TOKENS, TOKENS)
            assert seq.length() == len(TOKENS)
        for sent in sending:
            sent.result()
    assert "in the middle of a frame" in wires[0].reply()["message"]


def test_clients_that_read_no_reply_go_and_a_slow_reader_stays(client, shared, wires):
    slow, read = wires[0], frame({"op": "read", **wires[0].target, "start": 0, "stop": len(TOKENS)})

    def read_slowly():
        received = 0
        for _ in range(15 * STALLED_BUDGET_SECONDS):
            received += len(slow.stream.read(1 << 15))
            time.sleep(0.1)
        rest = 2 * TOKENS.nbytes - received
        return len(slow.stream.read(rest)) == rest

    with within_the_budget(client), ThreadPoolExecutor(1) as thread:
        for wire in wires:
            wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
            wire.socket.sendall(read)
            select.select([slow.socket], [], [])
        reading = thread.submit(read_slowly)
        assert np.array_equal(shared.read()[0], TOKENS)
        assert reading.result()


def test_clients_that_send_many_different_headers(client, wires):
    with within_the_budget(client):
        for wire in wires:
            for number in range(100):  # Each header takes 60 times its size once it is decoded.
                assert "unknown field" in wire.call({"op": "names", "x": [number, *[[]] * 900]})["message"]


def test_an_upload_gets_past_the_writers_that_wait_for_it(shared, wires):
    uploader, *writers = wires[: CLIENTS // 2]
    target = uploader.target
    assert uploader.call({"op": "begin", **target, "tokens": [len(TOKENS)], "at": [None]}) == {}
    with ThreadPoolExecutor(CLIENTS) as threads:
        replies = threads.map(lambda wire: wire.call({"op": "append", **target}, TOKENS, TOKENS), writers)
        time.sleep(STALLED_BUDGET_SECONDS + 0.5)  # The writers fill the budget, and none of them is stalled.
        assert uploader.call({"op": "fill", **target}, TOKENS, TOKENS) == {}
        assert uploader.call({"op": "end", **target, "commit": True}) == {}
        assert list(replies) == [{}] * len(writers)
    assert shared.length() == (2 + len(writers)) * len(TOKENS)
