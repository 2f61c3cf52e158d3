"""Ready-made arguments for the options `mask`, `depths` and `blocks`."""

from collections.abc import Iterable

import numpy as np

from . import checks
from .api.geometry import MAX_TOKENS
from .errors import InvalidRequest
from .kernels.layout import divide_up


def draft_tree(parents: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `mask` and `depths` with which each draft token sees the cache, its ancestors and itself.

    `parents[i]` is the index of token i's parent, which must come before it, or -1 for the cache's last token.
    """
    if not isinstance(parents, Iterable):
        raise InvalidRequest(f"parents must be a list of indices, not {checks.shown(parents)}")
    parents = list(parents.tolist() if hasattr(parents, "tolist") else parents)
    mask = np.eye(len(parents), dtype=bool)
    for token, parent in enumerate(parents):
        if checks.integer(f"parents[{token}]", parent, -1, token - 1) >= 0:
            mask[token] |= mask[parent]
    return mask, mask.sum(axis=1, dtype=np.int32) - 1


def bigbird_blocks(
    length: int,
    block_size: int = 64,
    *,
    queries: int | None = None,
    window_blocks: int = 3,
    global_blocks: int = 2,
    random_blocks: int = 3,
    seed: int = 0,
) -> tuple[int, np.ndarray]:
    """Returns the option `blocks` for BigBird's pattern over `length` keys and the last `queries` tokens (or all).

    A block sees the `window_blocks` centred on itself, the first `global_blocks`, and `random_blocks` of the others.
    Global blocks see everything. `causal` still applies, unless it is turned off.
    """
    length = checks.integer("length", length, 0, MAX_TOKENS)
    block_size = checks.integer("block_size", block_size, 1, MAX_TOKENS)
    earlier = length - (length if queries is None else checks.integer("queries", queries, 0, length))
    counts = {"window_blocks": window_blocks, "global_blocks": global_blocks, "random_blocks": random_blocks}
    window, first_local, randoms = (checks.integer(what, count, 0, MAX_TOKENS) for what, count in counts.items())
    seed = checks.integer("seed", seed, 0, 2**64)
    if window % 2 == 0:
        raise InvalidRequest(f"window_blocks must be odd, so that it has a centre, not {window}")
    if earlier % block_size and earlier // block_size < (length - 1) // block_size:
        raise InvalidRequest(f"the queries begin at token {earlier}, which must be a multiple of {block_size}")

    columns = np.arange(divide_up(length, block_size))
    rows = columns[earlier // block_size :][: divide_up(length - earlier, block_size)]
    visible = np.empty((len(rows), len(columns)), bool)
    for block, row in zip(rows.tolist(), visible, strict=True):
        row[:] = (abs(columns - block) <= window // 2) | (columns < first_local) | (block < first_local)
        others = columns[~row]
        row[np.random.default_rng([seed, block]).choice(others, min(randoms, len(others)), replace=False)] = True
    return block_size, visible
