"""Manages a snapshot's directory. Parts never change and the manifest is replaced whole, so a crash is harmless."""

import contextlib
import fcntl
import os
from pathlib import Path

from ..errors import InvalidRequest, NotFound, SnapshotError
from . import manifest, manifest_json

MANIFEST = "treedecode-manifest.json"
DRAFT = f"{MANIFEST}.new"


class Directory:
    """Every rank reads and writes parts in `path`. Only rank 0 calls the methods."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: int | None = None
        self._stamps: dict[str, tuple[int, ...]] = {}  # A part's stamp is its file's size and timestamps.

    @property
    def manifest_path(self) -> Path:
        return self.path / MANIFEST

    def _check_inside(self) -> None:
        if self.path.is_symlink():
            raise InvalidRequest(f"{self.path} is a symbolic link, and snapshots stay inside the state directory")

    @property
    def is_locked(self) -> bool:
        """Holding the lock file open is not enough, because a user may have moved the directory away."""
        try:
            return self._lock is not None and os.path.samestat(os.fstat(self._lock), (self.path / "lock").stat())
        except OSError:
            return False

    def lock(self) -> None:
        """Keeps out other jobs, which would delete this job's unpublished parts as leftovers."""
        if self.is_locked:
            return
        self.unlock()
        self._check_inside()
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        _sync(self.path.parent)
        self._lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.unlock()
            raise SnapshotError(f"another job is writing to {self.path}: give each its own state directory") from None
        except OSError:
            pass  # Some cluster file systems have no locks.

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def rename(self, path: Path) -> None:
        """The directory stays locked under its new name."""
        self.path = self.path.rename(path)
        _sync(path.parent)

    def _stamp(self, part: str) -> tuple[int, ...]:
        status = (self.path / part).stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def trust(self, parts: set[str]) -> None:
        """Records the stamps of parts that are known to be good. A part keeps its first stamp."""
        self._stamps = {part: self._stamps.get(part) or self._stamp(part) for part in parts}

    def intact_parts(self) -> list[str]:
        """Returns the trusted parts whose stamps still match. Reading them would cost as much as a full save."""
        return [part for part in self.parts() if part in self._stamps and self._stamps[part] == self._stamp(part)]

    def parts(self) -> set[str]:
        return set(filter(manifest_json.PART_NAME.fullmatch, os.listdir(self.path)))

    def read_manifest(self) -> bytes:
        self._check_inside()
        if not self.manifest_path.is_file():
            if self.path.is_dir() and self.parts():
                raise NotFound(f"{self.manifest_path} is missing: the first save did not finish, or a copy left it out")
            raise NotFound(f"there is no snapshot {self.path}")
        if self.manifest_path.stat().st_size > manifest_json.MAX_BYTES:
            raise SnapshotError(f"{self.manifest_path} is too large to be a manifest")
        return self.manifest_path.read_bytes()

    def publish(self, entries: list[manifest.Entry]) -> None:
        """Replaces the manifest, and removes the parts that it no longer names."""
        needed, text = manifest.files_of(entries), manifest_json.encode(entries)
        if unseen := needed - self.parts():
            raise SnapshotError(
                f"rank 0 cannot see {self.path / min(unseen)}: all ranks must share the state directory"
            )
        if changed := (needed & self._stamps.keys()).difference(self.intact_parts()):
            raise SnapshotError(f"{self.path / min(changed)} was changed during the save: save again")
        if len(text) > manifest_json.MAX_BYTES:
            raise SnapshotError("the manifest would be above 1 GiB: free some of the named sequences")
        write_durably(self.manifest_path, text)
        self._remove_all_but(needed)
        self.trust(needed)

    def tidy(self) -> None:
        """Removes the parts that an interrupted save has left, unless a damaged manifest hides which those are."""
        if self.parts() <= self._stamps.keys():  # All parts are published, so the manifest need not be read.
            return
        with contextlib.suppress(SnapshotError):
            published = manifest_json.parse(self.read_manifest(), self.path) if self.manifest_path.exists() else []
            self._remove_all_but(manifest.files_of(published))

    def remove_unfinished(self) -> None:
        """Removes a directory that has no manifest, unless it holds files that no save has written."""
        with contextlib.suppress(OSError):
            for name in (*self.parts(), DRAFT, "lock"):
                (self.path / name).unlink(missing_ok=True)
            self.path.rmdir()

    def _remove_all_but(self, needed: set[str]) -> None:
        for name in self.parts() - needed:
            with contextlib.suppress(OSError):
                (self.path / name).unlink()


def write_durably(path: Path, content: bytes) -> None:
    """A crash leaves the old content or the new. Only whoever has locked the directory may call this."""
    draft = path.with_name(DRAFT)
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file)
    _sync(path.parent)
    draft.replace(path)
    _sync(path.parent)


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
