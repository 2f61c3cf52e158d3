"""A named document is a fork that nobody writes to. Its metadata identifies its model and its tokens.

Each prefilled chunk replaces it in one step, so neither a checkpoint nor another client ever sees half of a change.
"""

import contextlib
import datetime
import logging
from typing import Any, NamedTuple

import numpy as np

from ..api.sequence import Sequence
from ..api.store import Store
from ..engine.engine import Engine, rank_of
from ..errors import InvalidRequest, NotFound
from ..snapshot.library import KEY, Stored, text_file_name
from . import identity
from .cache import ShardedCache
from .padding import common_prefix
from .prefix_hashes import hash_of, shared_tokens, token_fields
from .spot_check import spot_check
from .stored_document import StoredDocument

log = logging.getLogger(__name__)
FORMAT = 2
BOUNDARY_TOKENS = 16  # Earlier versions kept the blank lines at the end of a text.


def usable_tokens(cache: ShardedCache, document: Sequence | Stored, shared: int, prompt_tokens: int) -> int:
    """Returns how many of the `shared` tokens a prompt can go on from."""
    if isinstance(document, Sequence):
        usable = cache.resuming.nearest(document, shared)
    else:
        usable = cache.resuming.nearest_among(document.entry.points(), document.entry.geometry.retain, shared)
    return 0 if cache.traits.crosses_switch(usable, prompt_tokens) else usable


def mismatch(cache: ShardedCache, entry: Any, dtype: str) -> str | None:
    """Says why a document with this metadata and cache dtype does not suit the cache. This is collective."""
    if not isinstance(entry, dict) or entry.get("format") not in (1, FORMAT):
        return "is not a document that this version can read"
    current, own = cache.model_identity or identity.identify(cache.model), cache.sequences[0].dtype
    if difference := cache.ranks.first_problem(identity.difference(entry["model"], cache.model, current)):
        return f"was made by a different model ({entry['model']['source']!r}), with {difference}"
    return None if dtype == own else f"has cache dtype {dtype}, not {own}"


class Text(NamedTuple):
    file: bytes
    tokens: np.ndarray
    is_given: bool  # Otherwise it was read from the document, which another job may replace meanwhile.
    is_stored: bool


class NamedDocument:
    """A name with a text holds that and no question. Any other holds the last prompt."""

    def __init__(self, cache: ShardedCache, name: str, has_text: bool) -> None:
        self._cache, self._name, self._has_text, store = cache, name, has_text, cache.store
        has_folder = isinstance(store, Engine) and rank_of(store).storage.documents
        self.stored = StoredDocument(cache, store, name) if isinstance(store, Engine) and has_folder else None
        self._text: Text | None = None
        self._text_entry: dict[str, Any] | None = None
        self._entry = self._look_up()[0]  # This is the metadata as it was last seen.
        created = self._entry.get("created") or cache.ranks.broadcast(datetime.datetime.now().isoformat("T", "seconds"))
        self.created = datetime.datetime.fromisoformat(created)

    def set_text(self, text: Text) -> None:
        mark = hash_of(text.tokens)  # Another template makes other tokens of one text.
        self._text = text
        self._text_entry = {"file": text_file_name(text.file), "tokens": len(text.tokens), "mark": mark}

    def _look_up(self) -> tuple[dict[str, Any], Sequence | Stored | None]:
        """Returns the metadata and the document, which is in the store or else on the disk."""
        try:
            seq = Store.open(self._cache.store, self._name)  # An engine's own `open` would load all of it.
        except NotFound:
            return self._look_up_on_disk()
        self._refuse(mismatch(self._cache, seq.metadata.get(KEY), seq.dtype))
        return seq.metadata[KEY], seq

    def _look_up_on_disk(self) -> tuple[dict[str, Any], Stored | None]:
        if not self.stored or not (stored := self.stored.find()):
            return {}, None
        problem = mismatch(self._cache, stored.document, stored.entry.geometry.dtype)
        has_text = self._has_text or "text" in stored.document
        if problem and not has_text and self.stored.pass_over():
            return {}, None
        self._refuse(problem)
        return stored.document, stored

    def _refuse(self, problem: str | None) -> None:
        if problem := self._cache.ranks.first_problem(problem):
            remedy = "delete it with `treedecode documents remove`" if self.stored else "free it"
            raise InvalidRequest(f"the sequence {self._name!r} {problem}: choose another name, or {remedy}")

    def recall(self, cache: ShardedCache, tokens: np.ndarray) -> int:
        """Lets the cache's only row begin with as many of `tokens` as the document has, if that is more than now.

        Returns how many tokens `keep` could free in the store.
        """
        while True:
            self._entry, found = self._look_up()
            shared = shared_tokens(self._entry, tokens) if found else 0
            with contextlib.suppress(NotFound):  # Another client has just replaced it.
                usable = usable_tokens(cache, found, shared, len(tokens) + 1) if found else 0
                if usable <= cache.length or (fork := self._fork(found, usable)):
                    break
        cache.matched = max(cache.matched, shared)
        if usable > cache.length:
            assert fork
            try:
                fork = cache.partition.adopt(fork) if cache.partition else fork
                self._refuse(spot_check(cache, fork, tokens))
                fork, cache.sequences[0] = cache.sequences[0], fork
                cache.tokens = tokens[None, : cache.sequences[0].length()]
            finally:
                fork.free()
        return self._entry["tokens"] - shared if isinstance(found, Sequence) and self._may_write else 0

    def _fork(self, found: Sequence | Stored | None, tokens: int) -> Sequence | None:
        """Returns None if another job has just replaced it."""
        if isinstance(found, Sequence):
            return found.fork(min(tokens, found.length(found.layers - 1)))
        assert self.stored
        assert found
        return self.stored.load(found, tokens)

    def _warn_of_replacing(self, text: Text) -> None:
        """A document without a text ends in some question, so losing only its last tokens is no news."""
        if not self._entry or self._entry.get("text") == self._text_entry or self._cache.ranks.rank:
            return
        stored, shared = self._entry["tokens"], shared_tokens(self._entry, text.tokens)
        if shared < stored and ("text" in self._entry or shared < len(text.tokens) - BOUNDARY_TOKENS):
            message = "the text of the document %r is being replaced, which loses %s of its %s tokens"
            log.warning(message, self._name, f"{stored - shared:,}", f"{stored:,}")

    @property
    def _may_write(self) -> bool:
        if not (self._text and self._text_entry):
            return "text" not in self._entry
        return self._text.is_given or self._entry.get("text", {}).get("file") == self._text_entry["file"]

    def keep(self, seq: Sequence, tokens: np.ndarray, is_last: bool) -> None:
        """`seq` holds these tokens. With `is_last`, the prefill has ended."""
        is_wanted = self._may_write
        if text := self._text:
            common = common_prefix(tokens, text.tokens)
            is_same_text = text.is_stored and self._entry.get("text") == self._text_entry
            is_known = is_same_text and self._entry["tokens"] >= common
            # A prompt with a system message of its own parts from the text early.
            leaves_text = common < min(len(tokens), len(text.tokens) - BOUNDARY_TOKENS)
            is_wanted &= not (is_known or leaves_text)
            tokens, is_last = tokens[:common], is_last or common == len(text.tokens)
        tokens = tokens[: self._cache.resuming.nearest(seq, len(tokens)) if is_wanted else 0]
        if not is_wanted or (seq.length() and not len(tokens)):
            self.advance()
            return
        if text:
            self._warn_of_replacing(text)
        self._entry = {
            "format": FORMAT,
            "model": self._cache.model_identity,
            "created": self.created.isoformat(),
            **token_fields(tokens),
        } | ({"text": self._text_entry} if self._text else {})
        self._text = self._text and self._text._replace(is_stored=True)
        seq.fork(len(tokens), name=self._name, metadata={KEY: self._entry}, replace=True)
        if self.stored:
            self.stored.changed(self._text and self._text.file, is_last)

    def advance(self) -> None:
        if self.stored:
            self.stored.advance()

    def finish(self) -> None:
        """Waits for the save that runs in the background."""
        if self.stored:
            self.stored.finish()
