"""The service keeps to docs/protocol.md."""

import re
import struct

import numpy as np
import pytest
from support import ROOT, eventually, used_bytes
from wire import TOKEN, Wire, frame, padded

from treedecode.service.protocol.operations import OPERATIONS


def test_the_docs_list_every_operation_with_its_fields():
    rows = re.findall(r"^\| `(\w+)` \|(.*?)\|.*\|.*\|$", (ROOT / "docs/protocol.md").read_text(), re.MULTILINE)
    documented = {name: re.findall(r"`(\w+)`", fields) for name, fields in rows}
    assert documented == {name: operation.fields for name, operation in OPERATIONS.items()}


def test_a_session(wire):
    sequences = wire.create()
    assert wire.call({"op": "append", "sequences": sequences, "layer": 0}, 0 * TOKEN, TOKEN) == {}
    step = {"op": "decode", "sequences": sequences, "works": [[0, 1, None]], "options": {"return_lse": True}}
    reply = wire.call(step, TOKEN, 0 * TOKEN, 3 * TOKEN)
    assert reply == {"arrays": [["float32", [1, 1, 1]], ["float32", [1, 1]]]}
    assert np.frombuffer(wire.payload, np.float32)[::4] == pytest.approx([2, np.log(2)])
    assert wire.call({"op": "length", "sequences": sequences, "layer": 0}) == {"length": 2}


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"token": "wrong"}, "Unauthorized", "token is wrong"),
        ({"op": "names"}, "Unauthorized", "begin with a hello"),
        ({"version": 99}, "InvalidRequest", "version 1, not 99"),
        ({"version": True}, "InvalidRequest", "version 1, not True"),
    ],
)
def test_a_bad_hello_ends_the_connection(wire, change, error, cause):
    reply = wire.call(wire.hello | change)
    assert reply["error"] == error
    assert cause in reply["message"]
    assert wire.stream.read() == b""


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"GET / HTTP/1.1\r\n", "not a treedecode frame"),
        (struct.pack("<4sIQ", b"TREE", 0, 1 << 60), "above the limit"),
        (struct.pack("<4sIQ", b"TREE", 1, 0) + padded(b"\xc1"), "malformed"),
        (frame({"op": "names", "arrays": [["float32", [9]]]}), "malformed"),
    ],
)
def test_bytes_that_are_no_frame(wire, client, data, cause):
    wire.call(wire.hello)
    wire.socket.sendall(data)
    assert cause in wire.reply()["message"]
    assert client.names() == []


@pytest.mark.parametrize(
    ("header", "arrays", "cause"),
    [
        ({"op": "rm"}, 0, "op must be one of"),
        ({"op": "length", "layer": 0, "extra": 1}, 0, "unknown field 'extra'"),
        ({"op": "length", "layer": [0]}, 0, "layer must be"),
        ({"op": "append", "layer": 0}, 1, "takes 2 arrays"),
        ({"op": "fill", "layer": 0}, 2, "needs an open upload"),
        ({"op": "attend", "works": [[0]]}, 1, "each entry of works"),
        ({"op": "attend", "works": [[0, None, 5]]}, 1, "later needs an open upload"),
        ({"op": "attend", "works": [[0, None, None]], "options": {"x": 1}}, 1, "unknown option"),
        ({"op": "free", "sequences": [-1]}, 0, "freed"),
    ],
)
def test_a_bad_request_leaves_the_connection_usable(wire, header, arrays, cause):
    sequences = wire.create()
    assert cause in wire.call({"sequences": sequences} | header, *[TOKEN] * arrays)["message"]
    assert wire.call({"op": "append", "sequences": sequences, "layer": 0}, TOKEN, TOKEN) == {}


def test_a_float_layer_does_not_end_an_upload(wire):
    target = {"sequences": wire.create(), "layer": 0}
    assert wire.call({"op": "begin", **target, "tokens": [0], "at": [None]}) == {}
    assert "layer must be an integer" in wire.call({"op": "end", **target, "layer": 0.0, "commit": True})["message"]
    assert wire.call({"op": "end", **target, "commit": True}) == {}


def test_unnamed_sequences_are_private(wire, endpoint):
    sequences, other = wire.create(), Wire(endpoint)
    other.create()
    assert other.call({"op": "free", "sequences": sequences})["error"] == "NotFound"
    other.close()


def test_an_abandoned_upload_is_unseen_and_undone(wire, client):
    target = {"sequences": wire.create("abandoned"), "layer": 0}
    assert wire.call({"op": "begin", **target, "tokens": [1000], "at": [None]}) == {}
    assert wire.call({"op": "fill", **target}, TOKEN, TOKEN) == {}
    seq = client.open("abandoned")
    assert seq.length() == 0
    assert any(used_bytes(client))
    wire.socket.sendall(frame({"op": "fill", **target}, TOKEN, TOKEN)[:-5])
    wire.close()
    eventually(lambda: not any(used_bytes(client)))
    seq.append(TOKEN, TOKEN, at=0)
    seq.free()
