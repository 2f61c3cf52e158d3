"""The documents in a state directory. Each is a snapshot of its own, with a file for its text.

Earlier versions kept them all in `@checkpoint`, where they are still found. Reading takes no lock and writes nothing.
"""

import contextlib
import functools
import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from .. import checks
from ..errors import Error, InvalidRequest, NotFound, SnapshotError
from . import manifest
from .checkpoints import CHECKPOINT, dated_name
from .directory import DRAFT, MANIFEST, Directory, write_durably

log = logging.getLogger(__name__)
KEY = "treedecode.document"  # A sequence is a document if its metadata has this key.
MARK = "treedecode-document"  # This file tells a document's own folder from a snapshot that a user has saved of one.
TEXT_FILE = re.compile(r"text-[0-9a-f]{32}\.json")


def _spare_name(name: str) -> str:
    return f"document-{xxhash.xxh3_64_hexdigest(name.encode())}"


def _places(state_dir: Path, name: str) -> list[Path]:
    """The second is for a name that cannot be a folder's, or whose folder holds something else."""
    try:
        return [state_dir / checks.snapshot_name(name), state_dir / _spare_name(name)]
    except InvalidRequest:
        return [state_dir / _spare_name(name)]


def _is_marked(path: Path) -> bool:
    return os.path.exists(path / MARK)


def own_folder(state_dir: Path, name: str) -> Path:
    """Returns the folder that the document has or would get. That is never one with a user's snapshot or files."""
    places = _places(state_dir, name)
    if marked := next(filter(_is_marked, places), None):
        return marked
    is_free = not os.path.lexists(places[0]) or (places[0].is_dir() and set(os.listdir(places[0])) <= {"lock", DRAFT})
    return places[0] if is_free else places[-1]


def has_own_folder(state_dir: Path, name: str) -> bool:
    return any(_is_marked(path) and os.path.exists(path / MANIFEST) for path in _places(state_dir, name))


def text_file_name(content: bytes) -> str:
    """The name follows from the content, so a manifest can never be paired with another text."""
    return f"text-{xxhash.xxh3_128_hexdigest(content)}.json"


def document_of(metadata: str) -> dict[str, Any] | None:
    found = json.loads(metadata).get(KEY) if KEY in metadata else None
    return found if isinstance(found, dict) and {"model", "tokens", "created"} <= found.keys() else None


class Stored(NamedTuple):
    name: str
    path: Path
    entry: manifest.Entry
    document: dict[str, Any]

    def size(self) -> int:
        try:
            return sum((self.path / name).stat().st_size for name in manifest.files_of([self.entry]))
        except OSError as error:
            raise _unreadable(error) from error

    def text_file(self) -> bytes | None:
        """Returns None if it was made from token ids, by the last release, or with `Sequence.save`."""
        name = self.document.get("text", {}).get("file", "")
        try:
            content = (self.path / name).read_bytes() if TEXT_FILE.fullmatch(name) else None
        except FileNotFoundError:
            return None
        except OSError as error:
            raise _unreadable(error) from error
        if content is not None and text_file_name(content) != name:
            raise SnapshotError(f"{self.path / name} has been changed: delete it, and give the text again")
        return content


def _unreadable(error: OSError) -> SnapshotError:
    advice = ": its owner can share it with `chmod -R g+rX`" if isinstance(error, PermissionError) else ""
    return SnapshotError(f"cannot read {error.filename} ({error.strerror}){advice}")


def _entries(path: Path) -> list[manifest.Entry]:
    try:
        return _parsed(Directory(path).read_manifest(), path)
    except NotFound:
        return []
    except OSError as error:
        raise _unreadable(error) from error


@functools.lru_cache(256)
def _parsed(text: bytes, path: Path) -> list[manifest.Entry]:
    return manifest.parse(text, path / MANIFEST)


def _in_folder(path: Path) -> Stored | None:
    """A folder that was copied or renamed is known by its new name."""
    entries = _entries(path)
    if len(entries) != 1 or not (document := document_of(entries[0].metadata)):
        return None
    name = path.name
    with contextlib.suppress(OSError, ValueError):
        if _spare_name(marked := (path / MARK).read_text("utf-8")) == path.name:
            name = marked
    return Stored(name, path, entries[0], document)


def _in_checkpoint(state_dir: Path) -> dict[str, Stored]:
    path = state_dir / CHECKPOINT
    found = ((entry.name, entry, document_of(entry.metadata)) for entry in _entries(path))
    return {name: Stored(name, path, entry, document) for name, entry, document in found if name and document}


def find(state_dir: Path, name: str) -> Stored | None:
    """A document's own folder is newer than the checkpoint, which in turn is newer than a snapshot saved by hand."""
    if has_own_folder(state_dir, name):
        return _in_folder(own_folder(state_dir, name))
    return _in_checkpoint(state_dir).get(name) or _in_folder(_places(state_dir, name)[0])


def listed(state_dir: Path, on_error: Callable[[Error], object]) -> list[Stored]:
    """One that cannot be read does not hide the others."""
    found: dict[str, Stored] = {}
    try:
        folders = [path for path in state_dir.iterdir() if path.name[0] not in ".@" and os.path.isdir(path)]
    except OSError as error:
        raise _unreadable(error) from error
    for path in [state_dir / CHECKPOINT, *folders]:
        try:
            if path.name == CHECKPOINT:
                found |= _in_checkpoint(state_dir)
            elif (stored := _in_folder(path)) and (stored.name not in found or _is_marked(path)):
                found[stored.name] = stored
        except Error as error:
            on_error(error)
    return [found[name] for name in sorted(found)]


def begin_saving(directory: Directory, name: str, document: dict[str, Any], text: bytes | None, is_read: bool) -> bool:
    """Moves `directory` to the document's folder, locks it and writes the text. Returns whether to write the cache.

    What this job has not read is set aside, unless it is the same document. That may already be as complete.
    """
    state_dir, text_name = directory.path.parent, document.get("text", {}).get("file", "")
    directory.path = own_folder(state_dir, name)
    directory.lock()
    stored = _in_folder(directory.path)
    is_same = stored and text_name and all(stored.document.get(key) == document[key] for key in ("text", "model"))
    if stored and not (is_read or is_same):
        place, aside = directory.path, dated_name(directory.path.name[:200])
        directory.rename(state_dir / aside)
        log.warning("an earlier document %r, which this job has not used, is now named %r", name, aside)
        directory.path = place
        directory.lock()
    if not _is_marked(directory.path):
        write_durably(directory.path / MARK, name.encode())
    if TEXT_FILE.fullmatch(text_name):  # A fork under another name finds its text with the original.
        text = text or next((path.read_bytes() for path in state_dir.glob(f"*/{text_name}")), None)
        if text:
            write_durably(directory.path / text_name, text)
    return not (stored and is_same and stored.document["tokens"] >= document["tokens"])


def end_saving(directory: Directory, document: dict[str, Any]) -> None:
    _remove_texts(directory.path, but=document.get("text", {}).get("file"))


def make_way(directory: Directory) -> None:
    """Locks the folder for a snapshot. A document that has it moves to its other place."""
    directory.lock()
    if _is_marked(place := directory.path):
        write_durably(place / MARK, place.name.encode())
        directory.rename(place.with_name(_spare_name(place.name)))
        directory.path = place
        directory.lock()


def _remove_texts(path: Path, but: str | None = None) -> None:
    for name in filter(TEXT_FILE.fullmatch, os.listdir(path)):
        if name != but:
            (path / name).unlink()


def remove(state_dir: Path, name: str) -> bool:
    """Returns whether there was such a document. A snapshot saved by hand goes only if nothing else has the name."""
    try:
        if in_checkpoint := name in _in_checkpoint(state_dir):
            _remove_from_checkpoint(Directory(state_dir / CHECKPOINT), name)
        if remove_own_folder(state_dir, name) or in_checkpoint:
            return True
        if stored := find(state_dir, name):
            _remove_folder(Directory(stored.path))
        return stored is not None
    except OSError as error:
        raise SnapshotError(f"cannot remove {error.filename} ({error.strerror})") from error


def remove_own_folder(state_dir: Path, name: str) -> bool:
    if path := next(filter(_is_marked, _places(state_dir, name)), None):
        _remove_folder(Directory(path))
    return path is not None


def _remove_folder(directory: Directory) -> None:
    """Files that treedecode has not written stay."""
    with _locked(directory):
        directory.manifest_path.unlink(missing_ok=True)
        _remove_texts(directory.path)
        (directory.path / MARK).unlink(missing_ok=True)
        directory.remove_unfinished()


def _remove_from_checkpoint(directory: Directory, name: str) -> None:
    with _locked(directory):
        entries = manifest.parse(directory.read_manifest(), directory.manifest_path)
        directory.publish(manifest.selected(entries, lambda entry: entry.name != name))


@contextlib.contextmanager
def _locked(directory: Directory) -> Iterator[None]:
    directory.lock()
    try:
        yield
    finally:
        directory.unlock()
