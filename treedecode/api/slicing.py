"""Calls of any size, as a series of bounded ones that takes effect whole or not at all."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import Unavailable
from .driver import Driver, Work, check_range
from .geometry import Geometry
from .options import Options
from .tensors import Tensor, empty_like


@contextlib.contextmanager
def upload(driver: Driver, sequences: list[int], layer: int, tokens: list[int], at: list[int | None]) -> Iterator[None]:
    """With no tokens, this only holds the sequences still."""
    driver.begin(sequences, layer, tokens, at)
    try:
        yield
    except BaseException:
        with contextlib.suppress(Unavailable):  # a lost store drops its uploads by itself
            driver.end(sequences, layer, commit=False)
        raise
    driver.end(sequences, layer, commit=True)


def _fill(driver: Driver, geometry: Geometry, sequence: int, layer: int, k: Tensor, v: Tensor) -> None:
    for start in range(0, k.shape[0], geometry.chunk_tokens):
        stop = start + geometry.chunk_tokens
        driver.fill(sequence, layer, k.tokens(start, stop), v.tokens(start, stop))


def append(driver: Driver, geometry: Geometry, sequence: int, layer: int, k: Tensor, v: Tensor, at: int | None) -> None:
    if k.shape[0] <= geometry.chunk_tokens:
        driver.append(sequence, layer, k, v, at)
        return
    with upload(driver, [sequence], layer, [k.shape[0]], [at]):
        _fill(driver, geometry, sequence, layer, k, v)


def step(driver: Driver, geometry: Geometry, works: list[Work], options: Options) -> list[tuple[Any, Any]]:
    """Returns each work's output and log-sum-exp."""
    tokens = [0 if work.k is None else work.k.shape[0] for work in works]
    with upload(driver, [work.sequence for work in works], works[0].layer, tokens, [work.at for work in works]):
        for work in works:
            if work.k is not None and work.v is not None:
                _fill(driver, geometry, work.sequence, work.layer, work.k, work.v)
        return [_attend(driver, geometry, work, options) for work in works]


def _attend(driver: Driver, geometry: Geometry, work: Work, options: Options) -> tuple[Any, Any]:
    tokens, q_heads, _ = work.q.shape
    out = empty_like(work.q.like, (tokens, q_heads, geometry.value_dim))
    lse = empty_like(work.q.like, (tokens, q_heads), float32=True) if options.return_lse else None
    slice_tokens = geometry.step_rows // q_heads
    for start in range(0, tokens, slice_tokens):
        stop = min(start + slice_tokens, tokens)
        piece = Work(work.sequence, work.layer, work.q.tokens(start, stop), later=tokens - stop)
        out[start:stop], piece_lse = driver.step([piece], options)
        if lse is not None:
            lse[start:stop] = piece_lse
    return out, lse


def read(
    driver: Driver, geometry: Geometry, sequence: int, layer: int, start: int, stop: int | None
) -> tuple[np.ndarray, np.ndarray]:
    def checked_stop() -> int:
        length = driver.length(sequence, layer)
        end = length if stop is None else stop
        check_range(start, end, layer, length)
        return end

    end = checked_stop()
    if end - start <= geometry.chunk_tokens:
        return driver.read(sequence, layer, start, end)
    with upload(driver, [sequence], layer, [0], [None]):
        count = checked_stop() - start
        k = np.empty((count, geometry.kv_heads, geometry.head_dim), geometry.read_dtype)
        v = np.empty((count, geometry.kv_heads, geometry.value_dim), geometry.read_dtype)
        for first in range(0, count, geometry.chunk_tokens):
            last = min(first + geometry.chunk_tokens, count)
            k[first:last], v[first:last] = driver.read(sequence, layer, start + first, start + last)
        return k, v
