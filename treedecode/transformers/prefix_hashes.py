"""Describes a document's token ids in its metadata, and finds how many of them a prompt shares.

Metadata must be small, so it lists only the last ids. For the earlier ones it stores hashes of prefixes, under the key
"marks". Those have nothing to do with a sequence's marks.
"""

from typing import Any

import numpy as np
import xxhash

from .padding import common_prefix

LISTED_TOKENS, MAX_PREFIX_HASHES = 3072, 1024


def token_fields(tokens: np.ndarray) -> dict[str, Any]:
    hashed = max(len(tokens) - LISTED_TOKENS, 0)
    marks = _prefix_hashes(tokens, _prefix_lengths(hashed))
    return {"tokens": len(tokens), "marks": marks, "last": tokens[hashed:].tolist()}


def shared_tokens(entry: dict[str, Any], tokens: np.ndarray) -> int:
    """Counts the leading tokens that the document with this metadata is known to have."""
    hashed = entry["tokens"] - len(entry["last"])
    lengths = _prefix_lengths(hashed)
    if lengths and _prefix_hashes(tokens, lengths[:1]) != entry["marks"][:1]:  # Most documents are ruled out here.
        return 0
    equal = [a == b for a, b in zip(_prefix_hashes(tokens, lengths), entry["marks"], strict=True)]
    if all(equal):
        return hashed + common_prefix(tokens[hashed:], np.array(entry["last"]))
    return [0, *lengths][equal.index(False)]


def hash_of(tokens: np.ndarray) -> str:
    return _prefix_hashes(tokens, [len(tokens)])[0]


def _prefix_hashes(tokens: np.ndarray, lengths: list[int]) -> list[str]:
    running, hashes = xxhash.xxh3_64(), []
    for start, stop in zip([0, *lengths], lengths, strict=False):
        running.update(tokens[start:stop].astype("<i4").tobytes())
        hashes.append(running.hexdigest())
    return hashes


def _prefix_lengths(hashed: int) -> list[int]:
    stride = max(-(-hashed // MAX_PREFIX_HASHES), 64)
    return [min(stop, hashed) for stop in range(stride, hashed + stride, stride)]
