"""Speaks version 1 of docs/protocol.md byte by byte, with none of the package's own encoding."""

import json
import socket
import struct

import msgpack
import numpy as np

GEOMETRY = {"kv_heads": 1, "head_dim": 1, "dtype": "float32"}
TOKEN = np.ones((1, 1, 1), np.float32)


def padded(data):
    return data + bytes(-len(data) % 16)


def frame(header, *arrays):
    described = {"arrays": [["float32", array.shape] for array in arrays]} if arrays else {}
    packed, payload = msgpack.packb(header | described), b"".join(padded(array.tobytes()) for array in arrays)
    return struct.pack("<4sIQ", b"TREE", len(packed), len(payload)) + padded(packed) + payload


class Wire:
    def __init__(self, endpoint):
        found = json.loads(endpoint.read_text())
        self.socket = socket.create_connection((found["host"], found["port"]), 30)
        self.stream = self.socket.makefile("rb")
        self.hello = {"op": "hello", "version": 1, "token": found["token"]}

    def reply(self):
        magic, header_bytes, payload_bytes = struct.unpack("<4sIQ", self.stream.read(16))
        assert magic == b"TREE"
        header = msgpack.unpackb(self.stream.read(header_bytes + -header_bytes % 16)[:header_bytes])
        self.payload = self.stream.read(payload_bytes)
        return self.reply() if "working" in header else header

    def call(self, header, *arrays):
        self.socket.sendall(frame(header, *arrays))
        return self.reply()

    def create(self, name=None):
        assert self.call(self.hello) == {"version": 1}
        return [self.call({"op": "create", "geometry": GEOMETRY, "name": name})["sequence"]]

    def close(self):
        self.stream.close()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
