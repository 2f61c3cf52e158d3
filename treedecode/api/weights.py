"""The softmax weights themselves: written in place, or put together from steps that each cover some of them."""

import math
from typing import Any

import numpy as np

from ..errors import InvalidRequest
from ..kernels.abi import PAGE_TOKENS, STEP_WEIGHTS
from ..sizes import format_size
from .driver import Driver, Work
from .geometry import Geometry
from .options import Options
from .slicing import query_slices, upload
from .tensors import HostTensor, as_tensor, empty_like, from_host

MOST_ROWS = 2048  # so that a step covers many keys


def weights(driver: Driver, geometry: Geometry, work: Work, options: Options, top: int | None) -> Any:
    whole = Work(work.sequence, work.layer, work.q, later=0)
    with upload(driver, [work.sequence], work.layer, [0], [None]):
        length = driver.length(work.sequence, work.layer)
        all_on_host = top is None and not work.q.on_gpu
        if all_on_host:
            _check_room((*work.q.shape[:2], length))
        if all_on_host and driver.takes_whole(whole, options):
            lse = _log_sum_exp(driver, whole, options)
            (out,) = driver.weights(whole, options, HostTensor(lse, lse), 0, length, None)
            results = [from_host(work.q.like, out)]
        else:
            results, lse = _in_slices(driver, geometry, work, options, length, top)
    results += [from_host(work.q.like, lse, keep_dtype=True)] if options.return_lse else []
    return tuple(results) if len(results) > 1 else results[0]


def _check_room(shape: tuple[int, ...]) -> None:
    """Running out of memory inside the engine would lose it."""
    try:
        np.empty(shape, np.float32)
    except MemoryError as error:
        size = format_size(4 * math.prod(shape))
        raise InvalidRequest(
            f"there is no memory for {size} of weights {list(shape)}: pass top=, or fewer queries"
        ) from error


def _log_sum_exp(driver: Driver, work: Work, options: Options) -> np.ndarray:
    return as_tensor("lse", driver.step([work], options._replace(return_lse=True))[1]).to_host()


def _in_slices(
    driver: Driver, geometry: Geometry, work: Work, options: Options, length: int, top: int | None
) -> tuple[list[Any], np.ndarray]:
    """The weights and, with `top`, their positions; and the log-sum-exp."""
    (tokens, q_heads, _), like = work.q.shape, work.q.like
    out = empty_like(like, (tokens, q_heads, length if top is None else top))
    lse = np.empty((tokens, q_heads), np.float32)
    positions = np.empty((tokens, q_heads, top or 0), np.int64)
    for rows, piece, cut in query_slices(work, options, min(geometry.step_rows, MOST_ROWS)):
        lse[rows] = _log_sum_exp(driver, piece, cut)
        keys = STEP_WEIGHTS // lse[rows].size // PAGE_TOKENS * PAGE_TOKENS
        best = np.full(positions[rows].shape, -1, np.float32), np.full(positions[rows].shape, -1)
        for start in range(0, length, keys):
            stop = min(start + keys, length)
            found = driver.weights(piece, cut, HostTensor(lse[rows], lse), start, stop, top)
            if top is None:
                out[rows, :, start:stop] = from_host(like, found[0])
            else:
                best = largest(np.concatenate([best[0], found[0]], 2), np.concatenate([best[1], found[1]], 2), top)
        if top is not None:
            out[rows], positions[rows] = from_host(like, np.maximum(best[0], 0)), np.where(best[0] < 0, -1, best[1])
    return [out] if top is None else [out, from_host(like, positions, keep_dtype=True)], lse


def largest(values: np.ndarray, positions: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Along the last axis, descending, and ties in the order given. A hidden key's weight is -1 here."""
    count = values.shape[2]
    # As integers, positive floats order as they do, NaN comes first, and the index in the low half breaks ties.
    ranks = -(np.where(np.isnan(values), np.inf, values).view(np.int32).astype(np.int64) << 32) + np.arange(count)
    if top < count:
        ranks = np.partition(ranks, top, axis=2)[..., :top]
    order = np.sort(ranks, axis=2) & 0xFFFFFFFF
    return np.take_along_axis(values, order, 2), np.take_along_axis(positions, order, 2)
