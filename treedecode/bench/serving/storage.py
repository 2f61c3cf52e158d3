"""`bench storage`: moving a cache in and out, beside a plain socket and a plain file copy."""

import contextlib
import functools
import multiprocessing
import os
import shutil
import socket
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ... import Error, Store, spawn
from ..harness import OURS, Case, Row, median_microseconds
from ..harness.processes import describe_ranks, resident_bytes

CHUNK_TOKENS = 1 << 16
RECEIVE_BYTES = 8 << 20
REPEATS = 3


def measure(lengths: list[int], ranks: int, device: str, parent: Path) -> tuple[list[Row], str]:
    rows = []
    for tokens in lengths:
        flags = {"device": device, "cache_size": Case((tokens // ranks + 1024,)).cache_bytes}
        with tempfile.TemporaryDirectory(dir=parent) as state, spawn(ranks, state_dir=state, **flags) as client:
            rows += _measure(client, Case((tokens,)), Path(state))
            setting = describe_ranks(client)
    return rows, setting


def _measure(client: Store, case: Case, state: Path) -> list[Row]:
    tokens, rng, idle_bytes = case.lengths[0], np.random.default_rng(0), resident_bytes(client)
    chunk, q = case.random(rng, 2, min(tokens, CHUNK_TOKENS), case.kv_heads), case.random(rng, 1, case.q_heads)
    pieces = [chunk[:, : tokens - start] for start in range(0, tokens, CHUNK_TOKENS)]
    times: dict[tuple[str, str], list[float]] = defaultdict(list)

    @contextlib.contextmanager
    def timed(what: str, method: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        times[what, method].append(time.perf_counter() - start)

    seq = client.create(**case.geometry)
    for _ in range(REPEATS):
        seq.truncate(0)
        with timed("upload", OURS):
            for piece in pieces:
                seq.append(*piece)
        with _plain_socket() as connection, timed("upload", "plain socket"):
            _send(connection, [array for piece in pieces for array in piece])
        before = seq.attend(q)
        times["decode step", OURS].append(median_microseconds(functools.partial(seq.attend, q), 5) / 1e6)
        shutil.rmtree(state / "bench", ignore_errors=True)
        with timed("save", OURS):
            seq.save("bench")
        seq.free()
        with timed("load", OURS):
            seq = client.load("bench")
        if not np.array_equal(seq.attend(q), before):
            raise Error("the loaded sequence differs from the saved one")
        with timed("save", "file copy, with fsync"):
            with timed("load", "file copy"):
                shutil.copytree(state / "bench", state / "copy")
            for path in (state / "copy").iterdir():
                with path.open("rb") as file:
                    os.fsync(file)
        shutil.rmtree(state / "copy")
    memory = f"; the ranks grew by {(resident_bytes(client) - idle_bytes) / case.cache_bytes:.3f} x the cache"
    rows = []
    for (what, method), found in sorted(times.items(), key=lambda item: item[0][0]):
        seconds = float(np.median(found))
        note = f"{case.cache_bytes / seconds / 1e9:.2f} GB/s" + (memory if what == "decode step" else "")
        rows.append(Row(f"{what}, {tokens} tokens", method, 1e6 * seconds, note=note))
    return rows


@contextlib.contextmanager
def _plain_socket() -> Iterator[socket.socket]:
    """Connects to another process, which reads into one buffer over and over."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        receiver = multiprocessing.get_context("spawn").Process(target=_drain, args=(listener.getsockname(),))
        receiver.start()
        with listener.accept()[0] as connection:
            yield connection
    receiver.join()


def _send(connection: socket.socket, arrays: list[np.ndarray]) -> None:
    for array in arrays:
        connection.sendall(array.view(np.uint8).data)
    connection.shutdown(socket.SHUT_WR)
    connection.recv(1)  # This returns once the receiver has read everything.


def _drain(address: tuple[str, int]) -> None:
    buffer = bytearray(RECEIVE_BYTES)
    with socket.create_connection(address) as connection:
        while connection.recv_into(buffer):
            pass
