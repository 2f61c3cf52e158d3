"""Mutated frames and manifests are served or refused, and never cause another exception or a large allocation.

TREEDECODE_TEST_FUZZ_INPUTS sets how many inputs each test gets.
"""

import contextlib
import copy
import json
import os
import random
import shutil
import struct
import tracemalloc

import msgpack
import numpy as np
import pytest
from support import ROOT
from wire import GEOMETRY, padded

import treedecode
from treedecode.service import protocol
from treedecode.service.dispatcher import Dispatcher
from treedecode.service.session import Session
from treedecode.snapshot import manifest

INPUTS = int(os.environ.get("TREEDECODE_TEST_FUZZ_INPUTS", 1000))
LARGE_BYTES = 64 << 20
NUMBERS = [-1, 0, 1, 2, 3, 64, 4096, 1 << 30, 1 << 31, (1 << 63) - 1, 0.5, 1e300, float("nan")]
ODD_VALUES = [*NUMBERS, None, True, False, "", "bool", "int32", "../x", "é" * 300, [], {}, [[]], [None], {"a": 1}]
TOKENS, TARGET = [["float32", [1, 1, 1]]], {"sequences": [0], "layer": 0}
SIGHT = {"sights": [[True, True, True, 64, 0]], "alibi": True, "sinks": True, "window": 3, "softcap": 2.0}
SIGHT_ARRAYS = [["float32", [1]], ["float32", [1]], ["bool", [1, 1, 1]], ["int32", [1]], ["bool", [1, 1]]]
READING = {"sequences": [0], "works": [[0, None, None]]}
REQUESTS = [
    {"op": "create", "geometry": GEOMETRY | {"retain": [3], "layers": 1}, "name": None, "metadata": "{}"},
    {"op": "open", "name": "a"},
    {"op": "append", **TARGET, "at": None, "arrays": TOKENS * 2},
    {"op": "decode", **READING, "options": {"scale": 1.0, "return_lse": True}, "arrays": TOKENS * 3},
    {"op": "attend", **READING, "options": SIGHT, "arrays": TOKENS + SIGHT_ARRAYS},
    {"op": "weights", **READING, "start": 0, "stop": 1, "top": 1, "arrays": [*TOKENS, ["float32", [1, 1]]]},
    {"op": "read", **TARGET, "start": 0, "stop": 1},
    {"op": "begin", **TARGET, "tokens": [1], "at": [None]},
    {"op": "fill", **TARGET, "arrays": TOKENS * 2},
    {"op": "end", **TARGET, "commit": True},
    {"op": "fork", "sequences": [0], "length": 1, "name": None},
    {"op": "truncate", "sequences": [0], "length": 1},
    {"op": "reserve", "sequences": [0], "tokens": 1},
    {"op": "load", "snapshot": "absent", "name": None},
]


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def with_changed_values(rng, original):
    changed = json.loads(json.dumps(original))
    for _ in range(rng.choice([0, 1, 1, 1, 2, 4])):
        parent, key = rng.choice(list(places(changed)) or [({0: 0}, 0)])
        if rng.random() < 0.1:
            del parent[key]
        else:
            similar = NUMBERS if type(parent[key]) is int and rng.random() < 0.7 else ODD_VALUES
            parent[key] = copy.deepcopy(rng.choice(similar))
    return changed


def with_changed_bytes(rng, original):
    data = bytearray(original)
    for _ in range(rng.choice([0, 0, 0, 1, 5])):
        start, count = rng.randrange(len(data) + 1), rng.choice([1, 1, 4])
        data[start : start + rng.choice([count, count, count, 0, 99])] = rng.randbytes(count)
    return bytes(data)


@pytest.fixture(autouse=True)
def no_large_allocation():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < LARGE_BYTES


@pytest.fixture
def engine(tmp_path):
    with treedecode.Engine(device="cpu", cache_size="4MiB", state_dir=tmp_path) as engine:
        yield engine


def fuzzed_frame(rng):
    request = rng.choice(REQUESTS)
    header, payload = msgpack.packb(with_changed_values(rng, request)), bytes(16 * len(request.get("arrays", ())))
    return with_changed_bytes(rng, struct.pack("<4sIQ", b"TREE", len(header), len(payload)) + padded(header) + payload)


@pytest.mark.timeout(600 + INPUTS // 10)
def test_frames(engine):
    rng, replies, parsed = random.Random(0), [], 0
    seq = engine.create(**GEOMETRY, name="a")
    dispatcher, session = Dispatcher(engine._core, None, None, None), Session(replies.append)
    for number in range(INPUTS):
        if number % 20 == 0:
            dispatcher.disconnect(session)
            seq.truncate(0)
            seq.reserve(0)
            seq.append(*np.ones((2, 2, 1, 1)))
        data = fuzzed_frame(rng)
        with contextlib.suppress(protocol.ProtocolError):
            if len(data) >= protocol.PREFIX.size and protocol.frame_size(data, protocol.REQUEST) == len(data):
                dispatcher.serve([(session, protocol.decode(memoryview(bytearray(data))))])
                while dispatcher.has_work:
                    dispatcher.serve([])
                parsed += 1
                assert len(replies) == 1
                protocol.encode(replies[0].header, replies.pop().arrays)
    assert INPUTS / 4 < parsed < INPUTS


@pytest.mark.timeout(600 + INPUTS // 10)
def test_manifests(engine, tmp_path):
    rng, loaded, stored = random.Random(0), 0, ROOT / "tests" / "data" / "format-1"
    shutil.copytree(stored / "tiny", tmp_path / "tiny")
    originals = [json.loads(path.read_text()) for path in sorted(stored.glob("*/*.json"))]
    for _ in range(INPUTS):
        content = with_changed_values(rng, rng.choice(originals))
        content["checksum"] = manifest.checksum(content.get("sequences"))  # or little would get past that check
        (tmp_path / "tiny" / "treedecode-manifest.json").write_bytes(
            with_changed_bytes(rng, json.dumps(content).encode())
        )
        with contextlib.suppress(treedecode.SnapshotError, treedecode.CacheFull):
            engine.load("tiny").free()
            loaded += 1
    assert 0 < loaded < INPUTS
    assert not engine.stats()["ranks"][0]["used_bytes"]
