"""Calls of any size, as a series of bounded ones that takes effect whole or not at all."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import Error, InvalidRequest
from ..kernels.abi import ATTEND_SIGHT_BYTES
from ..sizes import format_size
from .driver import Driver, Work, check_range
from .geometry import Geometry
from .options import Options
from .tensors import Tensor, empty_like


@contextlib.contextmanager
def upload(driver: Driver, sequences: list[int], layer: int, tokens: list[int], at: list[int | None]) -> Iterator[None]:
    """Keeps other writers out, and adds the tokens that the block fills in. With no tokens it is only a lock."""
    began = True  # Ctrl-C may come just after `begin`, and ending an upload that never began is harmless
    try:
        try:
            driver.begin(sequences, layer, tokens, at)
        except Error:
            began = False
            raise
        yield
        driver.end(sequences, layer, commit=True)
    except BaseException:
        with contextlib.suppress(Error):  # a lost store drops its uploads by itself
            if began:
                driver.end(sequences, layer, commit=False)
        raise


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
    if len(works) == 1 and driver.takes_whole(works[0], options):
        return [driver.step(works, options)]
    tokens = [0 if work.k is None else work.k.shape[0] for work in works]
    with upload(driver, [work.sequence for work in works], works[0].layer, tokens, [work.at for work in works]):
        for work in works:
            if work.k is not None and work.v is not None:
                _fill(driver, geometry, work.sequence, work.layer, work.k, work.v)
        return [attend(driver, geometry, work, options.only(index)) for index, work in enumerate(works)]


def query_slices(work: Work, options: Options, most_rows: int) -> Iterator[tuple[slice, Work, Options]]:
    """The queries of a work in pieces that each fit one step, for use inside an upload."""
    tokens, q_heads, _ = work.q.shape
    start, count = 0, max(most_rows // q_heads, 1)
    while start < tokens:
        stop = min(start + count, tokens)
        cut = options._replace(sights=tuple(sight.tokens(start, stop) for sight in options.sights))
        if not cut.sights or cut.sights[0].bytes <= ATTEND_SIGHT_BYTES:
            yield (
                slice(start, stop),
                Work(work.sequence, work.layer, work.q.tokens(start, stop), later=tokens - stop),
                cut,
            )
            start = stop
        elif not (count := count // 2):
            raise InvalidRequest(
                f"mask, depths and blocks take {format_size(cut.sights[0].bytes)} for one query token, and the limit "
                f"is {format_size(ATTEND_SIGHT_BYTES)}: make the mask boolean, one for all heads, or cover fewer keys"
            )


def attend(driver: Driver, geometry: Geometry, work: Work, options: Options) -> tuple[Any, Any]:
    """For use inside an upload."""
    tokens, q_heads, _ = work.q.shape
    whole = Work(work.sequence, work.layer, work.q, later=0)
    if driver.takes_whole(whole, options):
        return driver.step([whole], options)
    out = empty_like(work.q.like, (tokens, q_heads, geometry.value_dim))
    lse = empty_like(work.q.like, (tokens, q_heads), float32=True) if options.return_lse else None
    for rows, piece, cut in query_slices(work, options, geometry.step_rows):
        out[rows], piece_lse = driver.step([piece], cut)
        if lse is not None:
            lse[rows] = piece_lse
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
