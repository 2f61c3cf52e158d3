"""A document under a name: a fork that nobody writes to, whose metadata tells its model and its tokens.

Each prefilled chunk replaces it in one step, so neither a checkpoint nor another client ever sees half of a change.
"""

import datetime
import json
from typing import Any

import numpy as np
import torch
import xxhash

from ..api.sequence import Sequence
from ..api.store import Store
from ..errors import InvalidRequest, NotFound
from .cache import common_prefix

KEY, FORMAT = "treedecode.document", 1
# Metadata is small: the last tokens are listed, and the earlier ones known by the hashes of so many prefixes.
LISTED_TOKENS, MOST_MARKS = 3072, 1024
IRRELEVANT_SETTINGS = ("transformers_version", "architectures", "dtype", "use_cache", "return_dict")
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _identity(model: Any) -> dict[str, Any]:
    checksums = []
    for weights in model.parameters():
        rows = weights.detach().view(INTEGERS[weights.element_size()])
        checksums.append(xxhash.xxh3_64_digest(rows.sum(-1, dtype=rows.dtype).cpu().numpy().tobytes()))
    settings = {
        name: xxhash.xxh32_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())
        for name, value in model.config.get_text_config(decoder=True).to_dict().items()
        if not (name.startswith(("_", "output_")) or name.endswith("_token_id") or name in IRRELEVANT_SETTINGS)
    }
    return {
        "source": str(model.name_or_path)[-200:],
        "dtype": str(model.dtype).removeprefix("torch."),
        "weights": xxhash.xxh3_64_hexdigest(b"".join(sorted(checksums))),
        "settings": settings,
    }


def _marks(tokens: np.ndarray, stops: list[int]) -> list[str]:
    running, marks = xxhash.xxh3_64(), []
    for start, stop in zip([0, *stops], stops, strict=False):
        running.update(tokens[start:stop].astype("<i4").tobytes())
        marks.append(running.hexdigest())
    return marks


def _stops(hashed: int) -> list[int]:
    stride = max(-(-hashed // MOST_MARKS), 64)
    return [min(stop, hashed) for stop in range(stride, hashed + stride, stride)]


class Keeper:
    def __init__(self, model: Any, store: Store, name: str, cache_dtype: str) -> None:
        self._store, self._name, self._cache_dtype, self._model = store, name, cache_dtype, _identity(model)
        kept = self._open()
        self.created = (
            datetime.datetime.fromisoformat(kept.metadata[KEY]["created"]) if kept else datetime.datetime.now()
        )

    def _open(self) -> Sequence | None:
        try:
            kept = self._store.open(self._name)
        except NotFound:
            return None
        if problem := self._mismatch(kept):
            raise InvalidRequest(f"the sequence {self._name!r} {problem}: choose another name, or free it")
        return kept

    def _mismatch(self, kept: Sequence) -> str | None:
        entry = kept.metadata.get(KEY)
        if not isinstance(entry, dict) or entry.get("format") != FORMAT:
            return "is no document that this version can read"
        theirs, ours = entry["model"], self._model
        # A setting that only one of them has comes from another version of transformers.
        changed = [name for name, value in ours["settings"].items() if theirs["settings"].get(name, value) != value]
        if changed:
            return f"was made by a different model ({theirs['source']!r}), with another {changed[0]}"
        if theirs["dtype"] != ours["dtype"]:
            return f"was made with the model in dtype {theirs['dtype']}, not {ours['dtype']}"
        if theirs["weights"] != ours["weights"]:
            return f"was made by a different model ({theirs['source']!r}), with other weights"
        return None if kept.dtype == self._cache_dtype else f"has cache dtype {kept.dtype}, not {self._cache_dtype}"

    def fork_matching(self, tokens: np.ndarray) -> tuple[Sequence | None, int]:
        """A private fork of as much of the kept document as `tokens` begin with, and that document's length."""
        while kept := self._open():
            entry = kept.metadata[KEY]
            hashed = entry["tokens"] - len(entry["last"])
            stops = _stops(hashed)
            alike = [a == b for a, b in zip(_marks(tokens, stops), entry["marks"], strict=True)]
            if all(alike):
                shared = hashed + common_prefix(tokens[hashed:], np.array(entry["last"]))
            else:
                shared = [0, *stops][alike.index(False)]
            try:
                return kept.fork(min(shared, kept.length(kept.layers - 1))), entry["tokens"]
            except NotFound:
                continue  # another client has just replaced it
        return None, 0

    def keep(self, seq: Sequence, tokens: np.ndarray) -> None:
        hashed = max(len(tokens) - LISTED_TOKENS, 0)
        entry = {"format": FORMAT, "model": self._model, "created": self.created.isoformat(timespec="seconds")}
        entry |= {"tokens": len(tokens), "marks": _marks(tokens, _stops(hashed)), "last": tokens[hashed:].tolist()}
        seq.fork(len(tokens), name=self._name, metadata={KEY: entry}, replace=True)
