"""Tables of token ids, as [row, slot], in which a slot may be padding or have no known id."""

import numpy as np

PADDING, UNKNOWN = -1, -2  # These stand in place of a token id.


def leading_padding(visible: np.ndarray) -> np.ndarray:
    """Counts each row's slots of left padding."""
    return np.where(visible.any(axis=1), visible.argmax(axis=1), visible.shape[1]) if visible.size else visible.sum(1)


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """Counts the leading columns in which two tables of token ids agree."""
    count = min(first.shape[-1], second.shape[-1])
    differs = np.atleast_2d((first[..., :count] != second[..., :count]) | (first[..., :count] == UNKNOWN)).any(axis=0)
    return int(differs.argmax()) if differs.any() else count
