"""Snapshots and checkpoints of an engine's sequences, each as the steps of a `Transfer`."""

import logging
import time
from pathlib import Path

from .. import checks
from ..api.geometry import MAX_TOKENS
from ..cache.admission import Admission
from ..cache.record import Record
from ..errors import InvalidRequest, SnapshotError
from ..sizes import format_size
from ..snapshot import loading, manifest, saving
from ..snapshot.directory import CHECKPOINT, Directory
from ..snapshot.transfer import Steps, Task, Tick
from .backend import Backend
from .catalog import Catalog

log = logging.getLogger(__name__)


class Storage:
    def __init__(
        self, state_dir: Path | None, rank: int, backend: Backend, catalog: Catalog, admission: Admission
    ) -> None:
        self.state_dir, self._backend, self._catalog, self._admission = state_dir, backend, catalog, admission
        self._rank = rank
        self._checkpoints = Directory(state_dir / CHECKPOINT) if state_dir else None
        self._checkpointed: saving.Saved | None = None  # once that directory is this job's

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
        try:
            yield from self._save([record], directory, lambda _: directory.lock(), saving.Saved())
        finally:
            directory.unlock()

    def _save(self, records: list[Record], directory: Directory, claim: Task, before: saving.Saved) -> Steps:
        frozen = [record.fork(MAX_TOKENS, record.name) for record in records]  # so that writers need not wait
        try:
            self._backend.synchronize()
            yield self._on_rank_0(claim)
            return (yield from saving.save(frozen, directory, self._rank, before))
        finally:
            for record in frozen:
                record.release()

    def load(self, snapshot: str, name: str | None) -> Steps:
        """Returns the new sequence's number."""
        directory = self._directory(snapshot)
        self._catalog.check_room([name], 0)
        entries = yield from self._read_manifest(directory)
        if len(entries) != 1:
            raise SnapshotError(f"{directory.path} is a checkpoint, not one sequence: use --restore")
        entries[0].name = name
        (number,), _ = yield from self._load(entries, directory)
        return number

    def _read_manifest(self, directory: Directory) -> Steps:
        texts = yield self._on_rank_0(lambda _: directory.read_manifest())
        return manifest.parse(texts[0], directory.manifest_path)

    def _load(self, entries: list[manifest.Entry], directory: Directory) -> Steps:
        room = [entry.name for entry in entries], sum(len(entry.layers) for entry in entries)
        self._catalog.check_room(*room)
        records = [self._catalog.new_record(e.geometry, e.name, e.metadata, e.first_rank) for e in entries]
        try:
            saved = yield from loading.load(entries, records, directory, self._admission)
            self._catalog.check_room(*room)  # others have been served meanwhile
        except BaseException:
            for record in records:
                record.release()
            raise
        return [self._catalog.add(record) for record in records], saved

    @property
    def wants_checkpoint(self) -> bool:
        return self._checkpoints is not None and bool(self._checkpointed or self._catalog.names())

    def checkpoint(self) -> Steps:
        directory, start = self._checkpoints, time.monotonic()
        assert directory

        def claim(_: Tick) -> None:
            directory.lock()
            if not self._checkpointed and directory.manifest_path.exists():
                log.warning("an earlier job's checkpoint, not restored, is now %s", directory.set_aside())

        records = [self._catalog.get(self._catalog.find(name)) for name in self._catalog.names()]
        saved = self._checkpointed = yield from self._save(
            records, directory, claim, self._checkpointed or saving.Saved()
        )
        done = len(records), format_size(saved.written_bytes), time.monotonic() - start
        self._log(logging.INFO, "checkpoint of %d sequence(s): wrote %s in %.1f s", *done)

    def claim_checkpoints(self, restore: bool) -> Steps:
        """For the start of a job, when a directory that another one uses is better found than at its end."""
        directory = self._checkpoints
        assert directory

        def claim(_: Tick) -> bool:
            directory.lock()
            return directory.manifest_path.exists()

        exists = (yield self._on_rank_0(claim))[0]
        if restore and exists:
            entries = yield from self._read_manifest(directory)
            numbers, self._checkpointed = yield from self._load(entries, directory)
            self._log(logging.INFO, "restored %d sequence(s) from %s", len(numbers), directory.path)
            for number in numbers:
                self._mark_if_torn(self._catalog.get(number))
        elif restore:
            self._log(logging.WARNING, "there is no checkpoint in %s to restore, so this starts empty", self.state_dir)

    def _mark_if_torn(self, record: Record) -> None:
        lengths = [shard.length for shard in record.shards]
        if len(set(lengths)) == 2 and lengths == sorted(lengths, reverse=True):
            record.torn_at = lengths[0]
            message = "the first layers of %r have %d tokens and the others %d: truncate it to that, or finish those"
            self._log(logging.WARNING, message, record.name, lengths[0], lengths[-1])

    def close(self) -> None:
        if self._checkpoints:
            self._checkpoints.unlock()
