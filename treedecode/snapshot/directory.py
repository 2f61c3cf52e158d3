"""A snapshot's directory. Parts are never changed and the manifest is replaced whole, so a crash spoils nothing."""

import contextlib
import fcntl
import os
import time
from pathlib import Path

from ..errors import InvalidRequest, NotFound, SnapshotError
from . import manifest

MANIFEST, CHECKPOINT = "treedecode-manifest.json", "@checkpoint"


class Directory:
    """Every rank reads and writes parts in `path`. The methods are for one rank."""

    def __init__(self, path: Path) -> None:
        self.path, self.manifest_path = path, path / MANIFEST
        self._lock: int | None = None

    def _check_inside(self) -> None:
        if self.path.is_symlink():
            raise InvalidRequest(f"{self.path} is a symbolic link, and snapshots stay inside the state directory")

    def lock(self) -> None:
        """Keeps out other jobs, which would take this one's unpublished parts for litter."""
        if self._lock is not None:
            return
        self._check_inside()
        self.path.mkdir(mode=0o700, exist_ok=True)
        _sync(self.path.parent)
        self._lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.unlock()
            raise SnapshotError(f"another job is writing to {self.path}: give each its own state directory") from None
        except OSError:
            pass  # some cluster file systems have no locks

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def set_aside(self) -> Path:
        """Gives a locked directory another name, and locks an empty one in its place."""
        aside = self.path.rename(f"{self.path}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
        self.unlock()
        self.lock()
        return aside

    def parts(self) -> set[str]:
        return set(filter(manifest.PART_NAME.fullmatch, os.listdir(self.path)))

    def read_manifest(self) -> bytes:
        self._check_inside()
        if not self.manifest_path.is_file():
            if self.path.is_dir() and self.parts():
                raise NotFound(f"{self.manifest_path} is missing: the first save did not finish, or a copy left it out")
            raise NotFound(f"there is no snapshot {self.path}")
        if self.manifest_path.stat().st_size > manifest.MAX_BYTES:
            raise SnapshotError(f"{self.manifest_path} is too large to be a manifest")
        return self.manifest_path.read_bytes()

    def publish(self, entries: list[manifest.Entry]) -> None:
        """Makes the written parts the snapshot, and removes all others."""
        needed, text = manifest.files_of(entries), manifest.encode(entries)
        if unseen := needed - self.parts():
            raise SnapshotError(
                f"rank 0 cannot see {self.path / min(unseen)}: all ranks must share the state directory"
            )
        if len(text) > manifest.MAX_BYTES:
            raise SnapshotError("the manifest would be above 1 GiB: free some of the named sequences")
        draft = self.path / f"{MANIFEST}.new"
        with draft.open("wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file)
        _sync(self.path)
        draft.replace(self.manifest_path)
        _sync(self.path)
        self._remove_all_but(needed)

    def tidy(self) -> None:
        """Removes the parts that an interrupted save has left, unless a damaged manifest hides which those are."""
        with contextlib.suppress(SnapshotError):
            published = manifest.parse(self.read_manifest(), self.path) if self.manifest_path.exists() else []
            self._remove_all_but(manifest.files_of(published))

    def _remove_all_but(self, needed: set[str]) -> None:
        for name in self.parts() - needed:
            with contextlib.suppress(OSError):
                (self.path / name).unlink()


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
