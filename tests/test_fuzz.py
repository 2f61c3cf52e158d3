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
from treedecode.api import marks
from treedecode.api.geometry import Geometry
from treedecode.service.protocol import frames
from treedecode.service.protocol.operations import OPERATIONS
from treedecode.service.server.dispatcher import Dispatcher
from treedecode.service.server.session import Session
from treedecode.snapshot import manifest_json

INPUTS = int(os.environ.get("TREEDECODE_TEST_FUZZ_INPUTS", 1000))
LARGE_BYTES = 64 << 20
NUMBERS = [-1, 0, 1, 2, 3, 64, 4096, 1 << 30, 1 << 31, (1 << 63) - 1, 0.5, 1e300, float("nan")]
ODD_VALUES = [*NUMBERS, None, True, False, "", "bool", "int32", "../x", "é" * 300, [], {}, [[]], [None], {"a": 1}]
TOKENS, TARGET = [["float32", [1, 1, 1]]], {"sequences": [0], "layer": 0}
SCALARS = {"scale": 0.5, "causal": True, "return_lse": True, "window": 3, "softcap": 2.0}
MASKING = {"sights": [[True, True, True, 64, 0]], "alibi": True, "sinks": True}
MASKING_ARRAYS = [["float32", [1]], ["float32", [1]], ["bool", [1, 1, 1]], ["int32", [1]], ["bool", [1, 1]]]
READING = {"sequences": [0], "works": [[0, None, None]], "options": {}}
WHOLE_GEOMETRY = GEOMETRY | {"layers": 1, "value_dim": 1, "retain": [3], "values_in_keys": False, "reproducible": False}
BEGIN = {"op": "begin", **TARGET, "tokens": [1], "at": [2]}
FILL = {"op": "fill", **TARGET, "arrays": TOKENS * 2}
REQUESTS = [
    {"op": "create", "geometry": WHOLE_GEOMETRY, "name": "b", "metadata": "{}"},
    {"op": "open", "name": "a"},
    {"op": "append", **TARGET, "at": 2, "arrays": TOKENS * 2},
    {"op": "decode", **READING, "works": [[0, 2, None]], "options": SCALARS, "arrays": TOKENS * 3},
    {"op": "attend", **READING, "works": [[0, None, 0]], "arrays": TOKENS},
    {"op": "attend", **READING, "options": MASKING, "arrays": TOKENS + MASKING_ARRAYS},
    {"op": "weights", **READING, "start": 0, "stop": 1, "top": 1, "arrays": [*TOKENS, ["float32", [1, 1]]]},
    {"op": "read", **TARGET, "start": 0, "stop": 1},
    {"op": "length", **TARGET},
    BEGIN,
    FILL,
    {"op": "end", **TARGET, "commit": True},
    {"op": "fork", "sequences": [0], "length": 1, "name": "b", "metadata": "{}", "replace": False},
    {"op": "truncate", "sequences": [0], "length": 1},
    {"op": "reserve", "sequences": [0], "tokens": 1, "at_once": 1},
    {"op": "mark", "sequences": [0]},
    {"op": "marks", "sequences": [0]},
    {"op": "marked_state", "sequences": [0], "length": 2},
    {"op": "unmark", "sequences": [0], "length": 2},
    {"op": "load", "snapshot": "saved", "name": "b"},
    *({"op": name} for name in ("names", "stats", "describe")),
]
# These would make a long run of random requests slow, or end it.
FINAL_REQUESTS = [
    {"op": "save", "sequences": [0], "snapshot": "saved"},
    {"op": "free", "sequences": [0]},
    {"op": "stop", "checkpoint": False},
]
OTHER_TYPES = [0, 1, 0.0, 1.0, True, False, "", "0", b"", b"\1", [], [0], {}, {"a": 0}, msgpack.ExtType(1, b"")]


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


def packed(request, changed):
    header, payload = msgpack.packb(changed), bytes(16 * len(request.get("arrays", ())))
    return struct.pack("<4sIQ", b"TREE", len(header), len(payload)) + padded(header) + payload


class InProcessService:
    def __init__(self, engine):
        self.engine, self.seq, self.replies = engine, engine.create(**GEOMETRY, name="a"), []
        self.dispatcher, self.session = Dispatcher(engine._core, None, None, None), Session(self.replies.append)
        self.seq.save("saved")

    def reset(self):
        self.dispatcher.disconnect(self.session)
        for name in set(self.engine.names()) - {"a"}:
            self.engine.open(name).free()
        self.seq.truncate(0)
        self.seq.reserve(0)
        self.seq.append(*np.ones((2, 2, 1, 1)))
        marks.mark(self.seq, self.seq)

    def ask(self, data):
        """Returns the name of the error, or None if the request was served."""
        try:
            if len(data) < frames.PREFIX.size or frames.frame_size(data, frames.REQUEST) != len(data):
                return "ProtocolError"
            self.dispatcher.serve([(self.session, frames.decode(memoryview(bytearray(data))))])
        except frames.ProtocolError:
            return "ProtocolError"
        while self.dispatcher.has_work:
            self.dispatcher.serve([])
        (reply,) = self.replies
        frames.encode(self.replies.pop())
        return reply.header.get("error")


def test_these_requests_cover_the_protocol():
    fields = {request["op"]: set(request) - {"op", "arrays"} for request in REQUESTS + FINAL_REQUESTS}
    assert fields == {name: set(operation.fields) for name, operation in OPERATIONS.items()}
    assert set(WHOLE_GEOMETRY) == set(Geometry.__dataclass_fields__)


@pytest.mark.parametrize("original", REQUESTS + FINAL_REQUESTS, ids=lambda request: request["op"])
def test_every_field_refuses_other_types_and_huge_integers(engine, original):
    service, request = InProcessService(engine), json.loads(json.dumps(original))
    service.reset()
    if original["op"] in ("fill", "end", "attend"):
        for earlier in [BEGIN] if original is FILL else [BEGIN, FILL]:
            assert service.ask(packed(earlier, earlier)) is None
    for parent, key in list(places(request)):
        right = parent[key]
        # A float may be given as an integer, and a value for each layer as one integer, or the other way round.
        allowed = {type(right), int} if type(right) is float or key == "retain" else {type(right)}
        allowed |= {list} if key in ("kv_heads", "head_dim", "value_dim") else set()
        allowed |= {int} if right is None and key == 2 and original["op"] != "decode" else set()  # This is `later`.
        huge = [-1, -(1 << 63), 1 << 32, (1 << 64) - 1] if type(right) is int else []
        for wrong in [value for value in OTHER_TYPES if type(value) not in allowed] + huge:
            parent[key] = wrong
            refusals = ("InvalidRequest", "ProtocolError", "NotFound" if wrong in huge else "")
            assert service.ask(packed(original, request)) in refusals, request
        parent[key] = right
    assert service.ask(packed(original, request)) is None  # So the refusals were due to the changes, and did no harm.


@pytest.mark.timeout(600 + INPUTS // 10)
def test_frames(engine):
    rng, service, errors = random.Random(0), InProcessService(engine), []
    for number in range(INPUTS):
        if number % 20 == 0:
            service.reset()
        request = rng.choice(REQUESTS)
        errors.append(service.ask(with_changed_bytes(rng, packed(request, with_changed_values(rng, request)))))
    assert 0 < errors.count("ProtocolError") < 3 * INPUTS / 4
    assert None in errors


@pytest.mark.timeout(600 + INPUTS // 10)
def test_manifests(engine, tmp_path):
    rng, loaded, stored = random.Random(0), 0, ROOT / "tests" / "data" / "format-1"
    shutil.copytree(stored / "tiny", tmp_path / "tiny")
    originals = [json.loads(path.read_text()) for path in sorted(stored.glob("*/*.json"))]
    shutil.copytree(marked := stored.with_name("format-3") / "marked", tmp_path / "tiny", dirs_exist_ok=True)
    originals.append(json.loads((marked / "treedecode-manifest.json").read_text()))
    for _ in range(INPUTS):
        content = with_changed_values(rng, rng.choice(originals))
        content["checksum"] = manifest_json.checksum(content.get("sequences"))  # or little would get past that check
        (tmp_path / "tiny" / "treedecode-manifest.json").write_bytes(
            with_changed_bytes(rng, json.dumps(content).encode())
        )
        with contextlib.suppress(treedecode.SnapshotError, treedecode.CacheFull):
            engine.load("tiny").free()
            loaded += 1
    assert 0 < loaded < INPUTS
    assert not engine.stats()["ranks"][0]["used_bytes"]
