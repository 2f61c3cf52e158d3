"""Gives the cached prefixes names for the time of a checkpoint, and finds them again after a restore.

Each leaf of the index becomes a named fork. Its token ids would not fit its metadata, so they go into a chain of empty
sequences, which leaves with the same beginning share.
"""

import base64
import json
import logging
from typing import Any

import numpy as np
import xxhash

from ..api.sequence import Sequence
from ..errors import CacheFull
from ..snapshot.manifest import Entry
from ..transformers import identity
from ..transformers.batching.memory import Memory, free_if_there
from ..transformers.batching.prefixes import Node
from ..transformers.cache import ShardedCache
from ..transformers.spot_check import why_not_batched

log = logging.getLogger(__name__)
KEY, FORMAT = "treedecode.prefix", 1
LINK_TOKENS = 8192


def worth_of(entry: Entry, cache: ShardedCache) -> int | None:
    """The most recently used prefix is worth most, and one of other weights least."""
    found = json.loads(entry.metadata).get(KEY, {}) if str(entry.name).startswith(f"{KEY}.") else {}
    if "place" not in found:
        return None
    assert cache.model_identity
    return found["place"] if found["model"].get("fingerprint") == cache.model_identity["fingerprint"] else -1


class SavedPrefixes:
    def __init__(self, cache: ShardedCache, memory: Memory) -> None:
        self._cache, self._store, self._memory = cache, cache.store, memory
        self._named: dict[str, Sequence] = {}
        self._maker = {"format": FORMAT, "model": cache.model_identity}

    def name_all(self) -> None:
        self._memory.is_saving = True
        taken = set(self._store.names())
        seed = json.dumps([self._maker, self._cache.sequences[0].dtype], sort_keys=True)
        try:
            for place, leaf in reversed(list(enumerate(self._memory.index.leaves()))):
                if (node := leaf.longest()).held:
                    self._name(node, place, seed, taken)
        except CacheFull as error:
            self._log(logging.WARNING, f"the checkpoint leaves out the least recently used prefixes: {error}")

    def _name(self, leaf: Node, place: int, seed: str, taken: set[str]) -> None:
        def add(source: Sequence, name: str, entry: dict[str, Any]) -> None:
            if name not in self._named:
                self._named[name] = source.fork(name=name, metadata={KEY: entry}, replace=name in taken)

        assert leaf.seq
        tokens, running, link = leaf.all_tokens()[: leaf.held], xxhash.xxh3_128((seed + leaf.salt).encode()), None
        for start in range(0, len(tokens), LINK_TOKENS):
            running.update(data := tokens[start : start + LINK_TOKENS].astype("<i4").tobytes())
            entry, link = {"after": link, "ids": base64.b64encode(data).decode()}, f"{KEY}.ids.{running.hexdigest()}"
            add(self._cache.sequences[0], link, entry)
        add(leaf.seq, f"{KEY}.{running.hexdigest()}", self._maker | {"salt": leaf.salt, "last": link, "place": place})

    def free_names(self) -> None:
        while self._named:
            free_if_there(self._named.popitem()[1])
        self._memory.is_saving = False

    def restore(self) -> None:
        """Moves this model's prefixes into the index. Those of other models stay until their room is needed."""
        found = {name: self._store.open(name) for name in self._store.names() if name.startswith(f"{KEY}.")}
        entries = {name: seq.metadata.get(KEY, {}) for name, seq in found.items()}
        leaves = sorted((name for name in found if "place" in entries[name]), key=lambda name: entries[name]["place"])
        used, verdicts = [], dict[str, str | None]()
        for name in leaves:
            entry, links = entries[name], [entries[name]["last"]]
            while links[-1] in entries and entries[links[-1]]["after"]:
                links.append(entries[links[-1]]["after"])
            if links[-1] not in entries:  # A client has freed it.
                continue
            data = b"".join(base64.b64decode(entries[link]["ids"]) for link in reversed(links))
            tokens = np.frombuffer(data, "<i4")[: found[name].length()]  # The restore may have cut it short.
            maker = json.dumps([entry["format"], entry["model"], found[name].dtype])
            if maker not in verdicts:
                verdicts[maker] = self._mismatch(entry, found[name], tokens)
            if not verdicts[maker]:
                fork = self._own_fork(found[name])
                self._memory.index.add(entry["salt"], tokens, fork)
                fork.free()
                used += [name, *links]
        for name in dict.fromkeys(used):
            found.pop(name).free()
        self._memory.foreign = list(found.values())
        for reason in filter(None, verdicts.values()):
            self._log(logging.WARNING, f"some saved prefixes are not reused, and go when room is needed: {reason}")
        if used:
            self._log(logging.INFO, f"{self._memory.index.evictable([])} tokens of prefixes are cached")

    def _own_fork(self, stored: Sequence) -> Sequence:
        partition = self._cache.partition
        return partition.adopt(stored.fork()) if partition else stored.fork()

    def _mismatch(self, entry: dict[str, Any], stored: Sequence, tokens: np.ndarray) -> str | None:
        cache, dtype = self._cache, self._cache.sequences[0].dtype
        assert cache.model_identity
        if entry["format"] != FORMAT:
            return "a later version wrote them"
        if other := cache.ranks.first_problem(identity.difference(entry["model"], cache.model, cache.model_identity)):
            return f"they were made by {entry['model']['source']!r}, with {other}"
        if stored.dtype != dtype:
            return f"they have cache dtype {stored.dtype}, not {dtype}"
        fork = self._own_fork(stored)
        problem = why_not_batched(cache, fork, tokens)
        fork.free()
        return problem and f"one {problem}"

    def _log(self, level: int, message: str) -> None:
        if self._cache.ranks.rank == 0:
            log.log(level, "%s", message)
