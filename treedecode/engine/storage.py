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
from ..snapshot.checkpoints import CHECKPOINT, CheckpointDirectories
from ..snapshot.directory import Directory
from ..snapshot.transfer import Steps, Task
from .backend import Backend
from .catalog import Catalog

log = logging.getLogger(__name__)
LAYERS_AT_ONCE = 512  # that are copied or released before clients get their turn again


class Storage:
    def __init__(
        self, state_dir: Path | None, rank: int, backend: Backend, catalog: Catalog, admission: Admission
    ) -> None:
        self.state_dir, self._backend, self._catalog, self._admission = state_dir, backend, catalog, admission
        self._rank = rank
        self._checkpoints = CheckpointDirectories(state_dir) if state_dir else None
        self._checkpointed: saving.Saved | None = None  # once this job has written or restored one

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
        frozen = record.fork(MAX_TOKENS, record.name)  # so that writers need not wait
        try:
            self._backend.synchronize()
            yield self._on_rank_0(lambda _: directory.lock())
            yield from saving.save([frozen], directory, self._rank, saving.Saved())
        finally:
            frozen.release()
            directory.unlock()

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
        directories, start = self._checkpoints, time.monotonic()
        assert directories
        frozen: dict[str, Record] = {}
        try:
            yield from self._freeze_named(frozen)
            self._backend.synchronize()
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

    def _freeze_named(self, frozen: dict[str, Record]) -> Steps:
        """Forks every named sequence, so that writers need not wait for the disk. Clients are served in between, and
        may move a sequence's tokens to a new name, so those that are named meanwhile are taken too."""
        catalog, first_new, layers = self._catalog, self._catalog.next_number, 0

        def freeze(record: Record | None) -> int:
            if not record or record.name is None:
                return 0
            if record.name in frozen:
                frozen.pop(record.name).release()
            frozen[record.name] = record.fork(MAX_TOKENS, record.name)
            return len(record.shards)

        for number in list(catalog.records):
            if (layers := layers + freeze(catalog.records.get(number))) >= LAYERS_AT_ONCE:
                layers = 0
                yield None
        for number in range(first_new, catalog.next_number):
            freeze(catalog.records.get(number))

    def claim_checkpoints(self, restore: bool) -> Steps:
        """For the start of a job, when a directory that another one uses is better found than at its end."""
        directories = self._checkpoints
        assert directories
        exists, others = (yield self._on_rank_0(lambda _: (directories.claim(restore), directories.others())))[0]
        if restore and exists:
            entries = yield from self._read_manifest(directories.main)
            numbers, self._checkpointed = yield from self._load(entries, directories.main)
            self._log(logging.INFO, "restored %d sequence(s) from %s", len(numbers), directories.main.path)
            for number in numbers:
                self._mark_if_torn(self._catalog.get(number))
        elif restore:
            hint = f"; to restore {others[-1]}, rename it to {CHECKPOINT}" if others else ""
            message = "there is no checkpoint in %s to restore, so this starts empty%s"
            self._log(logging.WARNING, message, self.state_dir, hint)

    def _mark_if_torn(self, record: Record) -> None:
        lengths = [shard.length for shard in record.shards]
        if len(set(lengths)) == 2 and lengths == sorted(lengths, reverse=True):
            record.torn_at = lengths[0]
            message = "the first layers of %r have %d tokens and the others %d: truncate it to that, or finish those"
            self._log(logging.WARNING, message, record.name, lengths[0], lengths[-1])

    def close(self) -> None:
        if self._checkpoints:
            self._checkpoints.close()
