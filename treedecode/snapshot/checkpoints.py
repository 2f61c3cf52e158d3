"""Where a job's checkpoints go, so that neither a crash nor a second job costs anyone's data."""

import logging
import secrets
import time
from pathlib import Path

from ..errors import SnapshotError
from .directory import Directory

log = logging.getLogger(__name__)
CHECKPOINT = "@checkpoint"


class CheckpointDirectories:
    """A job writes to `@checkpoint` only while that is empty or holds what this job has written or restored. Otherwise
    it writes beside it, and the two trade places once the new checkpoint is whole. The methods are for rank 0."""

    def __init__(self, state_dir: Path) -> None:
        self.main = self.current = Directory(state_dir / CHECKPOINT)
        self._owns_main = False

    def others(self) -> list[str]:
        """The names of the checkpoints that lie beside the main one."""
        found = (Directory(path) for path in self.main.path.parent.glob(f"{CHECKPOINT}-*"))
        return sorted(directory.path.name for directory in found if directory.manifest_path.exists())

    def claim(self, restore: bool) -> bool:
        """Refuses if another job has the main directory. Returns whether that holds a checkpoint."""
        self.main.lock()
        exists = self.main.manifest_path.exists()
        self._owns_main = restore or not exists
        if restore:
            self.main.trust(self.main.parts())
        return exists

    def choose(self) -> str:
        """Locks the directory for the next checkpoint, and returns its name."""
        if self.current is self.main and not (self._owns_main and self.main.is_locked):
            try:
                taken = self.claim(restore=False)
            except SnapshotError:
                taken = True
            if taken:
                self.current = Directory(self._new_path())
        self.current.lock()
        return self.current.path.name

    def settle(self) -> None:
        """Makes the checkpoint that has just been written the main one, unless another job has that."""
        if self.current is self.main:
            return
        try:
            self.main.lock()
        except SnapshotError:
            message = "another job uses %s, so this job's checkpoint is %s: rename it to %s to restore it"
            log.warning(message, self.main.path, self.current.path, CHECKPOINT)
            return
        path, earlier = self.main.path, self.main
        earlier.rename(self._new_path())
        earlier.unlock()
        self.main = Directory(path)
        self.current.rename(path)
        self.main, self._owns_main = self.current, True
        if earlier.manifest_path.exists():
            log.warning("an earlier job's checkpoint, not restored, is now %s", earlier.path)

    def _new_path(self) -> Path:
        return self.main.path.with_name(f"{CHECKPOINT}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")

    def close(self) -> None:
        self.main.unlock()
        self.current.unlock()
