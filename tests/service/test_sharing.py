"""Clients that misbehave, and the limits that keep them from harming others."""

import contextlib
import resource
import select
import socket
import struct
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
from support import assert_close, assert_exact, eventually, filled, grow, refused, step_for, tokens_for, used_bytes
from wire import GEOMETRY, TOKEN, Wire, frame, padded

import treedecode
from treedecode import reference
from treedecode.engine import catalog
from treedecode.kernels.abi import BLOCK_BYTES, PAGE_TOKENS
from treedecode.service.server import fairness, loop
from treedecode.service.server.connection import Connection
from treedecode.service.server.session import Session, Upload


def assert_served(client, rng):
    seq = filled(client, rng, 200)
    q, k, v = step_for(rng, seq, 4)
    assert_exact(seq, q, seq.decode(q, k, v))
    seq.free()


def test_200_clients_that_vanish_in_mid_append_leak_nothing(endpoint, client):
    tokens = np.ones((5000, 1, 1), np.float32)
    for number in range(200):
        with Wire(endpoint) as wire:
            target = {"sequences": wire.create(), "layer": 0}
            if number % 2:
                assert wire.call({"op": "begin", **target, "tokens": [10_000], "at": [None]}) == {}
                assert wire.call({"op": "fill", **target}, tokens, tokens) == {}
            wire.socket.sendall(frame({"op": "fill" if number % 2 else "append", **target}, tokens, tokens)[:20_000])
    eventually(lambda: client.stats()["sequences"] == 0)
    assert not any(used_bytes(client))


def test_slow_silent_and_deaf_clients_hold_up_nobody(endpoint, client, rng):
    tokens = np.ones((1 << 19, 1, 1), np.float32)
    with Wire(endpoint), Wire(endpoint) as slow, Wire(endpoint) as deaf:
        target = {"sequences": deaf.create(), "layer": 0}
        assert deaf.call({"op": "append", **target}, tokens, tokens) == {}
        deaf.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        deaf.socket.sendall(frame({"op": "read", **target, "start": 0, "stop": len(tokens)}))
        slow.create()
        for byte in frame({"op": "names"}):
            slow.socket.sendall(bytes([byte]))
            assert_served(client, rng)
        assert slow.reply() == {"names": []}
    eventually(lambda: not any(used_bytes(client)))


def test_requests_cannot_pile_up(wire):
    wire.create()
    wire.socket.sendall(frame({"op": "names"}) * 100)
    assert "before the reply" in wire.reply()["message"]


def test_others_decode_between_the_slices_of_a_long_prefill(endpoint, client, rng, monkeypatch):
    long, short, lengths = filled(client, rng, 0, name="long"), filled(client, rng, 10, name="short"), []
    with treedecode.connect(endpoint) as other:
        seq, watched, send_slice = other.open("short"), other.open("long"), client._driver.step

        def after_another_client(*arguments):
            q, k, v = step_for(rng, seq, 2)
            assert_exact(seq, q, seq.decode(q, k, v))
            lengths.append(watched.length())
            return send_slice(*arguments)

        monkeypatch.setattr(client._driver, "step", after_another_client)
        long.decode(*step_for(rng, long, 32, 4000))
    assert len(lengths) > 3
    assert (set(lengths), long.length(), short.length()) == ({0}, 4000, 10 + len(lengths))
    long.free()
    short.free()


def test_an_upload_yields_for_as_long_as_its_slice_took_while_others_are_busy(monkeypatch):
    rule, uploader, decoder = fairness.Fairness(), Session(print, upload=Upload([0], 0)), Session(print)

    def yields_at(now, *served):
        monkeypatch.setattr(fairness, "time", types.SimpleNamespace(monotonic=lambda: now))
        rule.served(list(served), now - 1)
        return rule.must_yield(uploader)

    assert [yields_at(10, uploader, decoder), yields_at(10.5), yields_at(10.9, decoder)] == [True, False, True]
    assert not yields_at(11.1, decoder)


def test_writers_go_on_during_a_save(endpoint, client, rng):
    seq = filled(client, rng, 200_000, name="busy")
    before = seq.read()[0]

    def rewrite():
        with treedecode.connect(endpoint) as other:
            mine = other.open("busy")
            while not saved.is_set():
                mine.truncate(150_000)
                mine.append(*np.full((2, 3000, 2, 24), mine.length(), np.float32))

    with ThreadPoolExecutor(1) as thread:
        saved = threading.Event()
        writing = thread.submit(rewrite)
        seq.save("busy")
        saved.set()
        writing.result()
    keys = client.load("busy").read()[0]
    assert np.array_equal(keys, before[: len(keys)]) or (keys[150_000:] == 150_000).all()
    assert np.array_equal(keys[:150_000], before[:150_000])
    seq.free()


def test_threads_share_a_client(client):
    def decode(seed):
        rng = np.random.default_rng(seed)
        seq = filled(client, rng, 0)
        q, k, v = step_for(rng, seq, 4, 100)
        steps = [seq.decode(q[i : i + 1], k[i : i + 1], v[i : i + 1]) for i in range(100)]
        assert_close(np.concatenate(steps), reference.attention(q, k, v)[0], "float32")
        grow(seq, rng, 50_000)  # an upload
        seq.free()

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(decode, range(8)))


def test_10000_appends_take_only_their_pages(client, rng):
    seq = filled(client, rng, 0, kv_heads=8, head_dim=128, dtype="float16")
    token, token_bytes = tokens_for(rng, seq, 1), 2 * 8 * 128 * 2
    for _ in range(10_000):
        seq.append(*token)
    assert PAGE_TOKENS * token_bytes >= BLOCK_BYTES
    assert 0 <= sum(used_bytes(client)) - 10_000 * token_bytes < PAGE_TOKENS * token_bytes


def test_nagles_delay_is_off_at_both_ends(client):
    listener = socket.create_server(("127.0.0.1", 0))
    with listener, socket.create_connection(listener.getsockname()), listener.accept()[0] as accepted:
        Connection(accepted, select.epoll(), print, None, None)
        for end in (accepted, client._driver._channel._socket):
            assert end.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_only_a_small_hello_is_read_before_the_token(wire):
    wire.socket.sendall(struct.pack("<4sIQ", b"TREE", 16, 2000))
    assert "above the limit of 1024" in wire.reply()["message"]


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (b"\x91" * 5000 + b"\xc0", "malformed"),
        (b"\x81\xa2op" + b"\xdd\xff\xff\xff\xff" * 500, "malformed"),
        (b"\x81\xa2op" + b"\x91" * 20 + b"\xc0", "nest at most"),
        (msgpack.packb({"op": "names", "arrays": [["float32", [1 << 40, 1 << 40, 0]]]}), "malformed"),
        (b"\x82" + b"\xa2op\xa5names" * 2, "the same key twice"),
        (msgpack.packb({"op": "create", "geometry": GEOMETRY | {"layers": 1 << 40}}), "layers must be"),
    ],
    ids=["deep", "claims", "nested", "shape", "repeated key", "layers"],
)
def test_headers_beyond_the_limits(wire, client, header, cause):
    wire.create()
    wire.socket.sendall(struct.pack("<4sIQ", b"TREE", len(header), 0) + padded(header))
    assert cause in wire.reply()["message"]
    assert client.names() == []


def test_an_upload_beyond_the_cache_is_refused_at_once(wire):
    target = {"sequences": wire.create(), "layer": 0}
    assert wire.call({"op": "begin", **target, "tokens": [1 << 30], "at": [None]})["error"] == "CacheFull"
    assert wire.call({"op": "append", **target}, TOKEN, TOKEN) == {}


def test_the_number_of_sequences_is_limited(rng):
    with treedecode.Engine(device="cpu") as store:
        seqs = [filled(store, rng, 0) for _ in range(catalog.MAX_SEQUENCES)]
        with refused(treedecode.CacheFull, naming=f"at most {catalog.MAX_SEQUENCES} sequences"):
            seqs[0].fork()
        seqs[1].free()
        seqs[0].fork()


def test_connections_are_limited_and_strangers_crowd_out_nobody(endpoint, rng):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(Wire(endpoint)) for _ in range(loop.MAX_UNAUTHENTICATED + 1)]
        assert "hello" in strangers[0].reply()["message"]
        clients = [stack.enter_context(treedecode.connect(endpoint)) for _ in range(loop.MAX_CLIENTS)]
        with refused(treedecode.Unavailable, naming="which is its limit"):
            treedecode.connect(endpoint)
        assert_served(clients[-1], rng)
