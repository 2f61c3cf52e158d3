"""`bench storage`: moving a cache in and out, beside a plain socket and a plain file copy."""

import multiprocessing
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..api.store import Store
from ..errors import Error
from ..service.spawn import spawn
from .cases import Case
from .processes import resident_bytes
from .results import OURS, Row, median_microseconds

CHUNK_TOKENS = 1 << 16
RECEIVE_BYTES = 8 << 20
REPEATS = 3


def measure(lengths: list[int], ranks: int, device: str, parent: Path) -> tuple[list[Row], dict[str, Any]]:
    rows = []
    for tokens in lengths:
        case = Case((tokens,))
        flags = {"device": device, "cache_size": Case((tokens // ranks + 1024,)).cache_bytes}
        with tempfile.TemporaryDirectory(dir=parent) as state, spawn(ranks, state_dir=state, **flags) as client:
            rows += _measure(client, case, Path(state))
            stats = client.stats()
    return rows, stats


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _measure(client: Store, case: Case, state: Path) -> list[Row]:
    tokens, rng, idle_bytes = case.lengths[0], np.random.default_rng(0), resident_bytes(client)
    chunk, q = case.random(rng, 2, min(tokens, CHUNK_TOKENS), case.kv_heads), case.random(rng, 1, case.q_heads)
    pieces = [chunk[:, : tokens - start] for start in range(0, tokens, CHUNK_TOKENS)]
    times: dict[tuple[str, str], list[float]] = {}

    def timed(what: str, method: str, seconds: float) -> None:
        times.setdefault((what, method), []).append(seconds)

    def upload() -> None:
        for piece in pieces:
            seqs[0].append(*piece)

    seqs = [client.create(**case.geometry)]
    for _ in range(REPEATS):
        seqs[0].truncate(0)
        timed("upload", OURS, _seconds(upload))
        timed("upload", "plain socket", _plain_socket([array for piece in pieces for array in piece]))
        before = seqs[0].attend(q)
        timed("decode step", OURS, median_microseconds(lambda: seqs[0].attend(q), 5) / 1e6)
        shutil.rmtree(state / "bench", ignore_errors=True)
        timed("save", OURS, _seconds(lambda: seqs[0].save("bench")))
        seqs.pop().free()
        timed("load", OURS, _seconds(lambda: seqs.append(client.load("bench"))))
        if not np.array_equal(seqs[0].attend(q), before):
            raise Error("the loaded sequence differs from the saved one")
        copying, syncing = _plain_copy(state)
        timed("save", "file copy, with fsync", copying + syncing)
        timed("load", "file copy", copying)
    memory = f"; the ranks grew by {(resident_bytes(client) - idle_bytes) / case.cache_bytes:.3f} x the cache"
    rows = []
    for (what, method), found in sorted(times.items(), key=lambda item: item[0][0]):
        seconds = float(np.median(found))
        note = f"{case.cache_bytes / seconds / 1e9:.2f} GB/s" + (memory if what == "decode step" else "")
        rows.append(Row(f"{what}, {tokens} tokens", method, 1e6 * seconds, note=note))
    return rows


def _plain_copy(state: Path) -> tuple[float, float]:
    """The seconds to copy the snapshot, and then to have it on the disk."""
    copying = _seconds(lambda: shutil.copytree(state / "bench", state / "copy"))
    start = time.perf_counter()
    for path in (state / "copy").iterdir():
        with path.open("rb") as file:
            os.fsync(file)
    syncing = time.perf_counter() - start
    shutil.rmtree(state / "copy")
    return copying, syncing


def _plain_socket(arrays: list[np.ndarray]) -> float:
    """To another process, which reads into one buffer over and over."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        receiver = multiprocessing.get_context("spawn").Process(target=_drain, args=(listener.getsockname(),))
        receiver.start()
        with listener.accept()[0] as connection:
            start = time.perf_counter()
            for array in arrays:
                connection.sendall(array.view(np.uint8).data)
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
            seconds = time.perf_counter() - start
    receiver.join()
    return seconds


def _drain(address: tuple[str, int]) -> None:
    buffer = bytearray(RECEIVE_BYTES)
    with socket.create_connection(address) as connection:
        while connection.recv_into(buffer):
            pass
