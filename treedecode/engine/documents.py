"""Loads and saves an engine's documents, each in its own folder. The methods that give `Steps` are collective."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..cache.pool import Memory
from ..cache.record import Record
from ..comm.mesh import Mesh
from ..errors import SnapshotError
from ..snapshot import library, library_changes, manifest, manifest_json, saving
from ..snapshot.directory import Directory
from ..snapshot.library import Stored
from ..snapshot.transfer import Steps, Task, Tick
from .catalog import Catalog

log = logging.getLogger(__name__)
Load = Callable[[list[manifest.Entry], Directory, Mesh | None], Steps]


@dataclass
class Folder:
    """What this job knows of one document's folder."""

    directory: Directory  # Its path is set when the folder is read or written.
    is_read: bool = False
    is_passed_over: bool = False  # What it holds is of no use to this job, and is set aside by the first save.
    saved: saving.Saved = field(default_factory=saving.Saved)
    holds: tuple[int, ...] | None = None  # These are the number and lengths of the named sequence that it holds.
    text_file: bytes | None = None
    failure: str | None = None  # The user has been told that this kept it from being written.


class Documents:
    def __init__(self, state_dir: Path, rank: int, memory: Memory, catalog: Catalog, load: Load) -> None:
        self._state_dir, self._rank, self._memory, self._catalog, self._load = state_dir, rank, memory, catalog, load
        self._folders: dict[str, Folder] = {}
        self._restored: list[str] | None = None  # It is set in a job that continues an earlier one.

    def _on_rank_0(self, task: Task) -> Task | None:
        return task if self._rank == 0 else None

    def folder(self, name: str) -> Folder:
        return self._folders.setdefault(name, Folder(Directory(self._state_dir / library.MARK)))

    def restore(self) -> Steps:
        """They count as named sequences from now on, but are loaded only when opened. Returns their names."""

        def names(_: Tick) -> list[str]:
            found = library.listed(self._state_dir, lambda error: log.warning("%s", error))
            return [stored.name for stored in found if library.has_own_folder(self._state_dir, stored.name)]

        self._restored = (yield self._on_rank_0(names))[0]
        return self._restored

    @property
    def restores(self) -> bool:
        return self._restored is not None

    def freed(self) -> list[str]:
        """A restoring job's next checkpoint drops what it has freed, be that a document or any other sequence."""
        held = [] if self._restored is None else [name for name, folder in self._folders.items() if folder.holds]
        return [name for name in held if self._catalog.number_of(name) is None]

    def names(self) -> set[str]:
        return set(self._restored or ()).difference(self.freed())

    def can_open(self, name: str) -> bool:
        """Only rank 0 calls this. Another job may have stored the document since this one was restored."""
        is_absent = self._catalog.number_of(name) is None and name not in self.freed()
        return self.restores and is_absent and library.has_own_folder(self._state_dir, name)

    def find(self, name: str) -> Steps:
        """Returns a `Stored` or None."""

        def look(_: Tick) -> tuple[str, bytes] | None:
            stored = None if is_hidden else library.find(self._state_dir, name)
            return stored and (stored.path.name, manifest_json.encode([manifest.alone(stored.entry)]))

        folder = self.folder(name)
        is_hidden = folder.is_passed_over or name in self.freed()
        if not (found := (yield self._on_rank_0(look))[0]):
            return None
        (entry,) = manifest_json.parse(found[1], path := self._state_dir / found[0])
        folder.is_read = True
        return Stored(name, path, entry, library.document_of(entry.metadata) or {})

    def read_text(self, stored: Stored) -> Steps:
        return (yield self._on_rank_0(lambda _: stored.text_file()))[0]

    def load(self, stored: Stored, mesh: Mesh | None, tokens: int | None = None) -> Steps:
        """Returns the number of a sequence. That has the document's name, unless it has only its first `tokens`."""
        entry, folder = manifest.alone(stored.entry, tokens), self.folder(stored.name)
        entry.name = stored.name if tokens is None else None
        (number,), saved = yield from self._load([entry], Directory(stored.path), mesh)
        folder.saved, folder.directory.path = saved, stored.path  # A save to the same place writes only what is new.
        with contextlib.suppress(OSError):
            folder.directory.trust(manifest.files_of([entry]) if self._rank == 0 else set())
        if tokens is None:
            folder.holds = self._version(stored.name)
        return number

    def _version(self, name: str) -> tuple[int, ...]:
        number = self._catalog.find(name)
        return number, *(shard.length for shard in self._catalog.get(number).by_layer)

    def save(self, record: Record) -> Steps:
        """Returns whether it is a document."""
        if record.name is None or not (document := library.document_of(record.metadata)):
            return False
        folder, version = self.folder(record.name), self._version(record.name)
        if folder.holds == version:
            return True
        directory, frozen = folder.directory, saving.frozen_fork(record)
        is_own = folder.text_file and library.text_file_name(folder.text_file) == document.get("text", {}).get("file")
        text_file = folder.text_file if is_own else None

        def begin(_: Tick) -> tuple[bool, str]:
            is_read = folder.is_read and not folder.is_passed_over
            is_new = library_changes.begin_saving(directory, str(record.name), document, text_file, is_read)
            return is_new, directory.path.name

        try:
            self._memory.synchronize()
            is_new, place = (yield self._on_rank_0(begin))[0]
            directory.path, folder.is_read, folder.is_passed_over = self._state_dir / place, True, False
            if is_new:
                folder.saved = yield from saving.save([frozen], directory, self._rank, folder.saved)
                yield self._on_rank_0(lambda _: library_changes.end_saving(directory, document))
        finally:
            frozen.release()
            directory.unlock()
        folder.holds, folder.failure = version, None
        return True

    def save_or_warn(self, name: str) -> Steps:
        """A job that cannot write still answers."""
        folder = self.folder(name)
        try:
            yield None  # A transfer needs one step, and there may be nothing to write.
            if (number := self._catalog.number_of(name)) is not None:
                yield from self.save(self._catalog.get(number))
        except SnapshotError as error:
            if self._rank == 0 and not folder.failure:
                log.warning("this job has stored nothing new of the document %r: %s", name, error)
            folder.failure = str(error)

    def save_all(self) -> Steps:
        """Returns the names of those that a checkpoint need not hold."""
        saved = set()
        for name in self._catalog.names():
            if (number := self._catalog.number_of(name)) is None:  # Clients are served in between.
                continue
            try:
                if (yield from self.save(self._catalog.get(number))):
                    saved.add(name)
            except SnapshotError:
                if not self.folder(name).failure:
                    raise
                saved.add(name)
        return saved

    def remove_freed(self) -> Steps:
        for name in self.freed():
            yield self._on_rank_0(lambda _, name=name: library_changes.remove_own_folder(self._state_dir, name))  # type: ignore[misc]
            del self._folders[name]
            self._restored = [other for other in self._restored or () if other != name]
            if self._rank == 0:
                log.info("removed the document %r, which was freed", name)
