"""Slices a call that exceeds the driver's limits, unless the driver takes it whole. The slices commit atomically."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import Error, InvalidRequest
from ..kernels.abi import ATTEND_MASKING_BYTES
from ..sizes import format_size
from .driver import Attends, Driver, Work, check_range, fits_one_step
from .geometry import LayerShape
from .options import Options
from .tensors import Tensor, empty_like, kind_of


@contextlib.contextmanager
def upload(driver: Driver, sequences: list[int], layer: int, tokens: list[int], at: list[int | None]) -> Iterator[None]:
    """Locks out other writers, and commits the tokens that the `with` block stores. With none it is only a lock."""
    began = True  # Ctrl-C may come just after `begin`, and ending an upload that never began is harmless.
    try:
        try:
            driver.begin(sequences, layer, tokens, at)
        except Error:
            began = False
            raise
        yield
        driver.end(sequences, layer, commit=True)
    except BaseException:
        with contextlib.suppress(Error):  # A store that is lost discards its uploads by itself.
            if began:
                driver.end(sequences, layer, commit=False)
        raise


def _fill(driver: Driver, shape: LayerShape, sequence: int, layer: int, k: Tensor, v: Tensor) -> None:
    for start in range(0, k.shape[0], shape.chunk_tokens):
        stop = start + shape.chunk_tokens
        driver.fill(sequence, layer, k.tokens(start, stop), v.tokens(start, stop))


def append(driver: Driver, shape: LayerShape, sequence: int, layer: int, k: Tensor, v: Tensor, at: int | None) -> None:
    if k.shape[0] <= shape.chunk_tokens:
        driver.append(sequence, layer, k, v, at)
        return
    with upload(driver, [sequence], layer, [k.shape[0]], [at]):
        _fill(driver, shape, sequence, layer, k, v)


def step(driver: Driver, shape: LayerShape, works: list[Work], options: Options) -> list[tuple[Any, Any]]:
    """Returns each work's output and log-sum-exp."""
    if len(works) == 1 and driver.takes_whole(works[0], options):
        return [driver.step(works, options)]
    tokens = [work.new_tokens for work in works]
    with upload(driver, [work.sequence for work in works], works[0].layer, tokens, [work.at for work in works]):
        for work in works:
            if work.k is not None and work.v is not None:
                _fill(driver, shape, work.sequence, work.layer, work.k, work.v)
        return attend_each(driver, shape, works, options)


def attend_each(driver: Attends, shape: LayerShape, works: list[Work], options: Options) -> list[tuple[Any, Any]]:
    """Attends within an upload. Small works share steps, so a long one beside them does not make them slow."""
    stored = [Work(work.sequence, work.layer, work.q, later=0) for work in works]

    def step_of(indices: list[int]) -> tuple[list[Work], Options]:
        maskings = tuple(options.maskings[index] for index in indices if options.maskings)
        return [stored[index] for index in indices], options._replace(maskings=maskings)

    def may_join(indices: list[int], index: int) -> bool:
        together, their_options = step_of([*indices, index])
        is_alike = kind_of(together[0].q.like) == kind_of(together[-1].q.like)
        return is_alike and fits_one_step(together, shape, their_options)

    steps: list[list[int]] = []
    for index in sorted(range(len(works)), key=lambda index: works[index].q.shape[0]):
        if steps and may_join(steps[-1], index):
            steps[-1].append(index)
        else:
            steps.append([index])
    results: dict[int, tuple[Any, Any]] = {}
    for indices in steps:
        together, their_options = step_of(indices)
        if len(indices) == 1:
            results[indices[0]] = attend(driver, shape, together[0], their_options)
        else:
            out, lse = driver.step(together, their_options)
            for index, rows in zip(indices, token_spans(together), strict=True):
                results[index] = out[rows], None if lse is None else lse[rows]
    return [results[index] for index in range(len(works))]


def token_spans(works: list[Work]) -> list[slice]:
    """Returns each work's part of their step's result."""
    bounds = itertools.accumulate((work.q.shape[0] for work in works), initial=0)
    return [slice(*pair) for pair in itertools.pairwise(bounds)]


def query_slices(
    work: Work, options: Options, most_rows: int, most_masking_bytes: float = ATTEND_MASKING_BYTES
) -> Iterator[tuple[slice, Work, Options]]:
    """Cuts a work's queries into slices of at most `most_rows` rows. Its new tokens must already be stored."""
    tokens, q_heads, _ = work.q.shape
    start, count = 0, max(most_rows // q_heads, 1)
    while start < tokens:
        stop = min(start + count, tokens)
        cut = options._replace(maskings=tuple(masking.tokens(start, stop) for masking in options.maskings))
        if not cut.maskings or cut.maskings[0].bytes <= most_masking_bytes:
            later = (work.later or 0) + tokens - stop
            yield slice(start, stop), Work(work.sequence, work.layer, work.q.tokens(start, stop), later=later), cut
            start = stop
        elif not (count := count // 2):
            raise InvalidRequest(
                f"mask, depths and blocks take {format_size(cut.maskings[0].bytes)} for one query token, and the limit "
                f"is {format_size(ATTEND_MASKING_BYTES)}: make the mask boolean, one for all heads, or cover fewer keys"
            )


def attend(driver: Attends, shape: LayerShape, work: Work, options: Options) -> tuple[Any, Any]:
    """Attends with any number of queries. The caller keeps other writers away, as an open upload does."""
    tokens, q_heads, _ = work.q.shape
    whole = Work(work.sequence, work.layer, work.q, later=0)
    if driver.takes_whole(whole, options):
        return driver.step([whole], options)
    out = empty_like(work.q.like, (tokens, q_heads, shape.value_dim))
    lse = empty_like(work.q.like, (tokens, q_heads), float32=True) if options.return_lse else None
    for rows, piece, cut in query_slices(work, options, shape.step_rows):
        out[rows], piece_lse = driver.step([piece], cut)
        if lse is not None:
            lse[rows] = piece_lse
    return out, lse


def read(
    driver: Driver, shape: LayerShape, sequence: int, layer: int, start: int, stop: int | None
) -> tuple[np.ndarray, np.ndarray]:
    def checked_stop() -> int:
        length = driver.length(sequence, layer)
        end = length if stop is None else stop
        check_range(start, end, layer, length)
        return end

    end = checked_stop()
    if end - start <= shape.chunk_tokens:
        return driver.read(sequence, layer, start, end)
    with upload(driver, [sequence], layer, [0], [None]):
        count = checked_stop() - start
        k = np.empty((count, shape.kv_heads, shape.head_dim), shape.read_dtype)
        v = np.empty((count, shape.kv_heads, shape.value_dim), shape.read_dtype)
        for first in range(0, count, shape.chunk_tokens):
            last = min(first + shape.chunk_tokens, count)
            k[first:last], v[first:last] = driver.read(sequence, layer, start + first, start + last)
        return k, v
