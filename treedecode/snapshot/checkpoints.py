"""Chooses the directory of a job's checkpoints, so that neither a crash nor a second job loses data."""

import logging
import secrets
import time
from pathlib import Path

from ..errors import Error
from .directory import MANIFEST, Directory

log = logging.getLogger(__name__)
CHECKPOINT = "@checkpoint"


def dated_name(stem: str) -> str:
    return f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


class CheckpointDirectories:
    """A job writes to `@checkpoint` only if that is empty or holds what this job has written or restored. Otherwise it
    writes to a sibling directory, and swaps the two once the new checkpoint is complete. Only rank 0 uses this."""

    def __init__(self, state_dir: Path) -> None:
        self.main = self.current = Directory(state_dir / CHECKPOINT)
        self._owns_main = False

    def others(self) -> list[str]:
        """Returns the names of the finished checkpoints beside the main one, with the newest last."""
        manifests = self.main.path.parent.glob(f"{CHECKPOINT}-*/{MANIFEST}")
        return [path.parent.name for path in sorted(manifests, key=lambda path: path.stat().st_mtime_ns)]

    def claim(self, restore: bool) -> bool:
        """Locks the main directory, and returns whether it holds a checkpoint. Raises if another job has the lock."""
        self.main.lock()
        exists = self.main.manifest_path.exists()
        self._owns_main = restore or not exists
        if restore:
            self.main.tidy()  # An interrupted save may have filled the disk.
            self.main.trust(self.main.parts())
        return exists

    def choose(self) -> str:
        """Locks the directory for the next checkpoint, and returns its name."""
        if self.current is self.main and not (self._owns_main and self.main.is_locked):
            try:
                taken = self.claim(restore=False)
            except Error:
                taken = True
            if taken:
                self.current = Directory(self._new_path())
        self.current.lock()
        return self.current.path.name

    def settle(self) -> None:
        """Makes the checkpoint that has just been written the main one, unless another job has locked that."""
        if self.current is self.main:
            return
        try:
            self.main.lock()
        except Error as error:
            message = "%s. This job's checkpoint is %s: rename it to %s to restore it"
            log.warning(message, error, self.current.path, CHECKPOINT)
            return
        path, earlier = self.main.path, self.main
        earlier.rename(self._new_path())
        earlier.unlock()
        self.main = Directory(path)
        self.current.rename(path)
        self.main, self._owns_main = self.current, True
        if earlier.manifest_path.exists():
            log.warning("an earlier job's checkpoint, not restored, is now %s", earlier.path)
        else:
            earlier.remove_unfinished()

    def _new_path(self) -> Path:
        return self.main.path.with_name(dated_name(CHECKPOINT))

    def close(self) -> None:
        self.main.unlock()
        self.current.unlock()
