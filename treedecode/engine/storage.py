"""Saves and loads snapshots and checkpoints. Each operation is a generator that a `Transfer` runs step by step."""

import logging
import time
from pathlib import Path

from .. import checks
from ..cache.admission import Admission
from ..cache.pool import Memory
from ..cache.record import Mark, Record
from ..comm.mesh import Mesh
from ..errors import InvalidRequest, SnapshotError
from ..sizes import format_size
from ..snapshot import library, library_changes, loading, manifest, manifest_json, saving
from ..snapshot.checkpoints import CHECKPOINT, CheckpointDirectories
from ..snapshot.directory import Directory
from ..snapshot.fitting import Worth, fitting
from ..snapshot.transfer import Steps, Task
from .catalog import Catalog, name_taken
from .documents import Documents

log = logging.getLogger(__name__)
LAYERS_AT_ONCE = 512  # A checkpoint forks or releases this many layers before it lets clients be served again.


class Storage:
    def __init__(
        self, state_dir: Path | None, rank: int, memory: Memory, catalog: Catalog, admission: Admission
    ) -> None:
        self.state_dir, self._memory, self._catalog, self._admission = state_dir, memory, catalog, admission
        self._rank = rank
        self._checkpoints = CheckpointDirectories(state_dir) if state_dir else None
        self._checkpointed: saving.Saved | None = None  # It is set once a checkpoint is written or restored.
        self.documents = Documents(state_dir, rank, memory, catalog, self._load) if state_dir else None

    def _on_rank_0(self, task: Task) -> Task | None:
        return task if self._rank == 0 else None

    def _log(self, level: int, message: str, *arguments: object) -> None:
        if self._rank == 0:
            log.log(level, message, *arguments)

    def _directory(self, snapshot: str) -> Directory:
        name = checks.snapshot_name(snapshot)
        if not self.state_dir:
            raise InvalidRequest("snapshots need a directory: start the store with state_dir (--state-dir)")
        return Directory(self.state_dir / name)

    def save(self, record: Record, snapshot: str) -> Steps:
        directory = self._directory(snapshot)
        frozen = saving.frozen_fork(record)
        try:
            self._memory.synchronize()
            yield self._on_rank_0(lambda _: library_changes.make_way(directory))
            yield from saving.save([frozen], directory, self._rank, saving.Saved())
        finally:
            frozen.release()
            directory.unlock()

    def load(self, snapshot: str, name: str | None) -> Steps:
        """Returns the new sequence's number."""
        directory = self._directory(snapshot)
        self._catalog.check_room([name], 0)
        self.check_not_stored(name)
        entries = yield from self._read_manifest(directory)
        if len(entries) != 1:
            raise SnapshotError(f"{directory.path} is a checkpoint, not one sequence: use --restore")
        entries[0].name = name
        (number,), _ = yield from self._load(entries, directory)
        return number

    def check_not_stored(self, name: str | None) -> None:
        """A restored document has its name although it is not loaded yet."""
        if name is not None and self.documents and name in self.documents.names():
            raise name_taken(name)

    def open_document(self, name: str) -> Steps:
        """Returns the number of a named sequence, which it first loads unless another client has been quicker."""
        assert self.documents
        if self._catalog.number_of(name) is None and (stored := (yield from self.documents.find(name))):
            yield from self.documents.load(stored, None)
        yield None
        return self._catalog.find(name)

    def _read_manifest(self, directory: Directory) -> Steps:
        texts = yield self._on_rank_0(lambda _: directory.read_manifest())
        return manifest_json.parse(texts[0], directory.manifest_path)

    def _load(self, entries: list[manifest.Entry], directory: Directory, mesh: Mesh | None = None) -> Steps:
        room = [entry.name for entry in entries], sum(len(entry.layers) for entry in entries)
        self._catalog.check_room(*room)
        records = [self._new_record(entry, mesh) for entry in entries]
        marks = {mark.number: self._new_mark(mark, mesh) for mark in manifest.marks_of(entries)}
        marked = [held for mark in marks.values() for held in mark.records]
        try:
            saved = yield from loading.load(manifest.with_marked(entries), records + marked, directory, self._admission)
            self._catalog.check_room(*room)  # Other clients may have taken the names or the room meanwhile.
        except BaseException:
            for record in records + marked:
                record.release()
            raise
        for entry, record in zip(entries, records, strict=True):
            record.marks = [marks[mark.number].share() for mark in entry.marks]
        return [self._catalog.add(record) for record in records], saved

    def _new_mark(self, mark: manifest.MarkEntry, mesh: Mesh | None) -> Mark:
        windows = self._new_record(mark.windows, mesh) if mark.windows else None
        return Mark(mark.length, windows, self._new_record(mark.state, None) if mark.state else None, holders=0)

    def _new_record(self, entry: manifest.Entry, mesh: Mesh | None) -> Record:
        if mesh and any(shape.kv_heads % mesh.head_groups for shape in entry.geometry.shapes):
            mesh = None
        return self._catalog.new_record(entry.geometry, entry.name, entry.metadata, entry.first_rank, mesh)

    @property
    def wants_checkpoint(self) -> bool:
        return self.documents is not None and bool(
            self._checkpointed or self._catalog.names() or self.documents.freed()
        )

    def checkpoint(self) -> Steps:
        directories, start = self._checkpoints, time.monotonic()
        assert directories
        assert self.documents
        frozen: dict[str, Record] = {}
        documents = yield from self.documents.save_all()
        yield from self.documents.remove_freed()
        if not self._checkpointed and documents.issuperset(self._catalog.names()):
            return
        try:
            yield from self._freeze_named(frozen, documents)
            self._memory.synchronize()
            name = (yield self._on_rank_0(lambda _: directories.choose()))[0]
            directory = Directory(directories.main.path.with_name(name)) if self._rank else directories.current
            records = [frozen[name] for name in sorted(frozen)]
            saved = yield from saving.save(records, directory, self._rank, self._checkpointed or saving.Saved())
            self._checkpointed = saved
            yield self._on_rank_0(lambda _: directories.settle())
            layers = 0
            while frozen:
                record = frozen.popitem()[1]
                record.release()
                if (layers := layers + len(record.shards)) >= LAYERS_AT_ONCE:
                    layers = 0
                    yield None
        finally:
            for record in frozen.values():
                record.release()
        done = len(records), format_size(saved.written_bytes), time.monotonic() - start
        self._log(logging.INFO, "checkpoint of %d sequence(s): wrote %s in %.1f s", *done)

    def _freeze_named(self, frozen: dict[str, Record], left_out: set[str]) -> Steps:
        """Forks every named sequence, so that writers need not wait for the disk. Clients are served in between, and
        may move a sequence's tokens to a new name, so those that are named meanwhile are taken too."""
        catalog, first_new, layers = self._catalog, self._catalog.next_number, 0

        def freeze(record: Record | None) -> int:
            if not record or record.name is None or record.name in left_out:
                return 0
            if record.name in frozen:
                frozen.pop(record.name).release()
            frozen[record.name] = saving.frozen_fork(record)
            return record.geometry.layers

        for number in list(catalog.records):
            if (layers := layers + freeze(catalog.records.get(number))) >= LAYERS_AT_ONCE:
                layers = 0
                yield None
        for number in range(first_new, catalog.next_number):
            freeze(catalog.records.get(number))

    def claim_checkpoints(self, restore: bool, mesh: Mesh | None = None, worth_of: Worth | None = None) -> Steps:
        """Locks the checkpoint directory, and restores if asked. Doing so at startup reveals a conflict early.

        Sequences whose KV heads `mesh` divides are restored onto it, and the others onto the engine's own.
        """
        directories = self._checkpoints
        assert directories
        exists, others = (yield self._on_rank_0(lambda _: (directories.claim(restore), directories.others())))[0]
        assert self.documents
        if documents := (yield from self.documents.restore()) if restore else []:
            self._log(logging.INFO, "%d stored document(s) will be loaded when they are asked for", len(documents))
        if restore and exists:
            entries = yield from self._read_manifest(directories.main)
            # Earlier versions kept documents here. One that has got its own folder since is newer there.
            entries = manifest.selected(entries, lambda e: e.name not in documents or library.KEY not in e.metadata)
            if worth_of:
                blocks, whole = min((yield lambda _: self._memory.capacity)), entries
                if (entries := fitting(whole, worth_of, mesh or self._catalog.mesh, blocks)) is not whole:
                    self._log(
                        logging.WARNING, "the cache has no room for the least recently used of the saved prefixes"
                    )
            numbers, self._checkpointed = yield from self._load(entries, directories.main, mesh)
            self._log(logging.INFO, "restored %d sequence(s) from %s", len(numbers), directories.main.path)
            for number in numbers:
                self._mark_if_torn(self._catalog.get(number))
        elif restore and not documents:
            hint = f"; to restore {others[-1]}, rename it to {CHECKPOINT}" if others else ""
            message = "there is no checkpoint in %s to restore, so this starts empty%s"
            self._log(logging.WARNING, message, self.state_dir, hint)

    def _mark_if_torn(self, record: Record) -> None:
        lengths = [shard.length for shard in record.by_layer]
        if len(set(lengths)) == 2 and lengths == sorted(lengths, reverse=True):
            record.torn_at = lengths[0]
            message = "the first layers of %r have %d tokens and the others %d: truncate it to that, or finish those"
            self._log(logging.WARNING, message, record.name, lengths[0], lengths[-1])

    def close(self) -> None:
        if self._checkpoints:
            self._checkpoints.close()
