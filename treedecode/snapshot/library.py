"""Finds the documents in a state directory. Each is a snapshot of its own, with a file for its text.

Earlier versions kept them all in `@checkpoint`, where they are still found. Reading takes no lock and writes nothing.
"""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from .. import checks
from ..errors import Error, InvalidRequest, NotFound, SnapshotError
from . import manifest, manifest_json
from .checkpoints import CHECKPOINT
from .directory import DRAFT, MANIFEST, Directory

KEY = "treedecode.document"  # A sequence is a document if its metadata has this key.
MARK = "treedecode-document"  # This file tells a document's own folder from a snapshot that a user has saved of one.
TEXT_FILE = re.compile(r"text-[0-9a-f]{32}\.json")


def spare_name(name: str) -> str:
    return f"document-{xxhash.xxh3_64_hexdigest(name.encode())}"


def places_for(state_dir: Path, name: str) -> list[Path]:
    """The second is for a name that cannot be a folder's, or whose folder holds something else."""
    try:
        return [state_dir / checks.snapshot_name(name), state_dir / spare_name(name)]
    except InvalidRequest:
        return [state_dir / spare_name(name)]


def is_marked(path: Path) -> bool:
    return os.path.exists(path / MARK)


def own_folder(state_dir: Path, name: str) -> Path:
    """Returns the folder that the document has or would get. That is never one with a user's snapshot or files."""
    places = places_for(state_dir, name)
    if marked := next(filter(is_marked, places), None):
        return marked
    is_free = not os.path.lexists(places[0]) or (places[0].is_dir() and set(os.listdir(places[0])) <= {"lock", DRAFT})
    return places[0] if is_free else places[-1]


def has_own_folder(state_dir: Path, name: str) -> bool:
    return any(is_marked(path) and os.path.exists(path / MANIFEST) for path in places_for(state_dir, name))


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
    return manifest_json.parse(text, path / MANIFEST)


def in_folder(path: Path) -> Stored | None:
    """A folder that was copied or renamed is known by its new name."""
    entries = _entries(path)
    if len(entries) != 1 or not (document := document_of(entries[0].metadata)):
        return None
    name = path.name
    with contextlib.suppress(OSError, ValueError):
        if spare_name(marked := (path / MARK).read_text("utf-8")) == path.name:
            name = marked
    return Stored(name, path, entries[0], document)


def checkpoint_documents(state_dir: Path) -> dict[str, Stored]:
    path = state_dir / CHECKPOINT
    found = ((entry.name, entry, document_of(entry.metadata)) for entry in _entries(path))
    return {name: Stored(name, path, entry, document) for name, entry, document in found if name and document}


def find(state_dir: Path, name: str) -> Stored | None:
    """A document's own folder is newer than the checkpoint, which in turn is newer than a snapshot saved by hand."""
    if has_own_folder(state_dir, name):
        return in_folder(own_folder(state_dir, name))
    return checkpoint_documents(state_dir).get(name) or in_folder(places_for(state_dir, name)[0])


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
                found |= checkpoint_documents(state_dir)
            elif (stored := in_folder(path)) and (stored.name not in found or is_marked(path)):
                found[stored.name] = stored
        except Error as error:
            on_error(error)
    return [found[name] for name in sorted(found)]
