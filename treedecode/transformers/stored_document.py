"""Keeps a named document in an engine's state directory. It is saved in the background, while the model goes on."""

import time
from typing import Any

from ..api.sequence import Sequence
from ..engine.engine import Engine, rank_of
from ..errors import SnapshotError
from ..snapshot.library import Stored
from ..snapshot.transfer import Steps
from .cache import ShardedCache

SAVE_EVERY_SECONDS = 120


class StoredDocument:
    """All methods are collective."""

    def __init__(self, cache: ShardedCache, engine: Engine, name: str) -> None:
        self._cache, self._engine, self._core, self._name = cache, engine, rank_of(engine), name
        assert self._core.storage.documents
        self._documents = self._core.storage.documents
        self._saved_at, self._is_due = time.monotonic(), False

    @property
    def failure(self) -> str | None:
        return self._documents.folder(self._name).failure

    def _run(self, steps: Steps) -> Any:
        with self._engine._lock:
            return self._core.run_transfer(steps)

    def find(self) -> Stored | None:
        return self._run(self._documents.find(self._name))

    def pass_over(self) -> bool:
        """A job that does not restore may begin afresh, as it may with any other name. Returns whether it may."""
        self._documents.folder(self._name).is_passed_over = not self._documents.restores
        return not self._documents.restores

    def text_file(self) -> bytes | None:
        """Returns the text that this job has given the name, or else the one on the disk."""
        if (own := self._documents.folder(self._name).text_file) or not (stored := self.find()):
            return own
        return self._run(self._documents.read_text(stored))

    def load(self, stored: Stored, tokens: int) -> Sequence | None:
        """Returns a private sequence of the first tokens, or None if another job has replaced them meanwhile.

        If those are all, the engine also gets the document under its name.
        """
        partition, is_whole = self._cache.partition, tokens == stored.document["tokens"]
        try:
            number = self._run(
                self._documents.load(stored, partition.mesh if partition else None, None if is_whole else tokens)
            )
        except SnapshotError:
            if (now := self.find()) and now == stored:
                raise
            return None
        loaded = Sequence(self._core, self._engine._lock, self._core.catalog.handle(number), None)
        return loaded.fork() if is_whole else loaded

    def changed(self, text_file: bytes | None, is_complete: bool) -> None:
        """Call this when the named sequence has been replaced."""
        self._documents.folder(self._name).text_file = text_file
        is_old = self._cache.ranks.broadcast(time.monotonic() - self._saved_at > SAVE_EVERY_SECONDS)
        self._is_due |= is_complete or is_old
        self.advance()

    def advance(self) -> None:
        """Does not wait for the disk. Call it often, since a save takes several steps."""
        core = self._core
        with self._engine._lock:
            if core.transfer:
                core.advance_transfer(0)
            if self._is_due and not core.transfer:
                self._saved_at, self._is_due = time.monotonic(), False
                core.begin_transfer(self._documents.save_or_warn(self._name))

    def finish(self) -> None:
        while not self._core.lost and (self._core.transfer or self._is_due):
            with self._engine._lock:
                self._core.finish_transfer()
            self.advance()
