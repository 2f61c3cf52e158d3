"""Computes the softmax weights, either in one pass or in slices of the queries and keys."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import InvalidRequest
from ..kernels.abi import PAGE_TOKENS, STEP_WEIGHTS
from .driver import Driver, Work
from .geometry import LayerShape
from .options import Options
from .slicing import attend, query_slices, upload
from .tensors import HostTensor, as_tensor, cast_like, empty_like, from_host, zeros_beside

MOST_ROWS = 2048  # Few rows per slice leave room for many keys.


def weights(driver: Driver, shape: LayerShape, work: Work, options: Options, top: int | None) -> Any:
    (tokens, q_heads, _), like = work.q.shape, work.q.like
    write = top is None and tokens and driver.weights_writer(Work(work.sequence, work.layer, work.q, later=0), options)
    if write and (length := driver.length(work.sequence, work.layer)):
        out = _allocate(zeros_beside, work.q, (tokens, q_heads, length))
        _, lse = attend(driver, shape, work, options._replace(return_lse=True))
        write(as_tensor("lse", lse), as_tensor("weights", out))
        results = [cast_like(like, out) if work.q.on_gpu else from_host(like, out), lse]
    else:
        with upload(driver, [work.sequence], work.layer, [0], [None]):
            results = _weights_in_slices(driver, shape, work, options, driver.length(work.sequence, work.layer), top)
    *found, lse = results
    return (*found, lse) if options.return_lse else tuple(found) if top else found[0]


def _allocate(make: Callable[[Any, tuple[int, ...]], Any], like: Any, shape: tuple[int, ...]) -> Any:
    try:
        return make(like, shape)
    except (MemoryError, RuntimeError) as error:  # torch raises RuntimeError when it is out of memory.
        raise InvalidRequest(f"there is no memory for weights {list(shape)}: pass top=, or fewer queries") from error


def _weights_in_slices(
    driver: Driver, shape: LayerShape, work: Work, options: Options, length: int, top: int | None
) -> list[Any]:
    """Returns the weights, then their positions if `top` is given, then the log-sum-exp."""
    (tokens, q_heads, _), like = work.q.shape, work.q.like
    out = _allocate(empty_like, like, (tokens, q_heads, length if top is None else top))
    lse = np.empty((tokens, q_heads), np.float32)
    positions = np.empty((tokens, q_heads, top or 0), np.int64)
    for rows, piece, cut in query_slices(work, options, min(shape.step_rows, MOST_ROWS)):
        lse[rows] = as_tensor("lse", driver.step([piece], cut._replace(return_lse=True))[1]).to_host()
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
    others: list[np.ndarray] = [positions, lse] if top else [lse]
    return [out, *(from_host(like, array, keep_dtype=True) for array in others)]


def largest(values: np.ndarray, positions: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Selects the `top` largest along the last axis, in stable descending order. A masked key has the weight -1."""
    count = values.shape[2]
    # As integers, positive floats order as they do, NaN comes first, and the index in the low half breaks ties.
    ranks = -(np.where(np.isnan(values), np.inf, values).view(np.int32).astype(np.int64) << 32) + np.arange(count)
    if top < count:
        ranks = np.partition(ranks, top, axis=2)[..., :top]
    order = np.sort(ranks, axis=2) & 0xFFFFFFFF
    return np.take_along_axis(values, order, 2), np.take_along_axis(positions, order, 2)
