"""A named document is a fork that nobody writes to. Its metadata identifies its model and its tokens.

Each prefilled chunk replaces it in one step, so neither a checkpoint nor another client ever sees half of a change.
"""

import datetime
from typing import Any

import numpy as np
import torch
import xxhash

from ..api.sequence import Sequence
from ..errors import InvalidRequest, NotFound
from . import attention, identity
from .cache import ShardedCache, common_prefix
from .forward import last_logits
from .tensorless_cache import FixedLengthCache

KEY, FORMAT = "treedecode.document", 2
# Metadata must be small, so it lists only the last tokens, and has the hashes of some prefixes for the earlier ones.
LISTED_TOKENS, MAX_PREFIX_HASHES = 3072, 1024
SPOT_CHECK_TOKENS = 16


def _prefix_hashes(tokens: np.ndarray, lengths: list[int]) -> list[str]:
    running, hashes = xxhash.xxh3_64(), []
    for start, stop in zip([0, *lengths], lengths, strict=False):
        running.update(tokens[start:stop].astype("<i4").tobytes())
        hashes.append(running.hexdigest())
    return hashes


def _prefix_lengths(hashed: int) -> list[int]:
    stride = max(-(-hashed // MAX_PREFIX_HASHES), 64)
    return [min(stop, hashed) for stop in range(stride, hashed + stride, stride)]


class NamedDocument:
    def __init__(self, cache: ShardedCache, name: str) -> None:
        self._cache, self._name = cache, name
        stored = self._open()
        self.created = (
            datetime.datetime.fromisoformat(stored.metadata[KEY]["created"]) if stored else datetime.datetime.now()
        )

    def _open(self) -> Sequence | None:
        try:
            stored = self._cache.store.open(self._name)
        except NotFound:
            return None
        self._refuse(self._mismatch(stored))
        return stored

    def _refuse(self, problem: str | None) -> None:
        if problem := self._cache.ranks.first_problem(problem):
            raise InvalidRequest(f"the sequence {self._name!r} {problem}: choose another name, or free it")

    def _mismatch(self, stored: Sequence) -> str | None:
        entry, dtype = stored.metadata.get(KEY), self._cache.sequences[0].dtype
        if not isinstance(entry, dict) or entry.get("format") not in (1, FORMAT):
            return "is no document that this version can read"
        model = self._cache.model
        current = self._cache.model_identity or identity.identify(model)
        if difference := identity.difference(entry["model"], model, current):
            return f"was made by a different model ({entry['model']['source']!r}), with {difference}"
        return None if stored.dtype == dtype else f"has cache dtype {stored.dtype}, not {dtype}"

    def fork_prefix(self, tokens: np.ndarray) -> tuple[Sequence | None, int]:
        """Returns a private fork of the prefix that the document shares with `tokens`, and the document's length."""
        while stored := self._open():
            entry = stored.metadata[KEY]
            hashed = entry["tokens"] - len(entry["last"])
            lengths = _prefix_lengths(hashed)
            equal = [a == b for a, b in zip(_prefix_hashes(tokens, lengths), entry["marks"], strict=True)]
            if all(equal):
                shared = hashed + common_prefix(tokens[hashed:], np.array(entry["last"]))
            else:
                shared = [0, *lengths][equal.index(False)]
            try:
                return stored.fork(min(shared, stored.length(stored.layers - 1))), entry["tokens"]
            except NotFound:
                continue  # Another client has just replaced it.
        return None, 0

    def spot_check(self, fork: Sequence, tokens: np.ndarray) -> None:
        """Computes the first tokens again, to notice what the identity cannot see, such as a hook or changed code."""
        model, count, errors = self._cache.model, min(fork.length(), SPOT_CHECK_TOKENS), []
        start = fork.fork(count)

        def compare(layer: int, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
            for computed, stored in zip((k, v), start.read(layer), strict=True):
                new, old = computed[0].flatten(1).float().cpu(), torch.tensor(stored.astype("f4")).flatten(1)
                # The median passes over a token that rounding has sent to another expert.
                errors.append(((new - old).norm(dim=1) / old.norm(dim=1).clamp(min=1e-20)).median().item())
            return start.attend(q[0], layer, **options)[None]

        try:
            ids = torch.tensor(tokens[None, :count], dtype=torch.long, device=model.device)
            attention.run_with(model, compare, lambda: last_logits(model, FixedLengthCache(fork.layers), input_ids=ids))
        finally:
            start.free()
        # Another device or chunk size rounds differently, and TF32 does so even in float32.
        bound = 0.02 if (model.dtype, fork.dtype) == (torch.float32, "float32") else 0.25
        problem = f"holds keys and values that are {max(errors):.0%} from those that this model computes"
        self._refuse(problem if max(errors) > bound else None)

    def save(self, seq: Sequence, tokens: np.ndarray) -> None:
        hashed, created = max(len(tokens) - LISTED_TOKENS, 0), self.created.isoformat(timespec="seconds")
        entry = {
            "format": FORMAT,
            "model": self._cache.model_identity,
            "created": created,
            "tokens": len(tokens),
            "marks": _prefix_hashes(tokens, _prefix_lengths(hashed)),
            "last": tokens[hashed:].tolist(),
        }
        seq.fork(len(tokens), name=self._name, metadata={KEY: entry}, replace=True)
