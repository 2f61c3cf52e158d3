"""Saves, moves and removes the documents of a state directory, each under its folder's lock."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import SnapshotError
from . import manifest, manifest_json
from .checkpoints import CHECKPOINT, dated_name
from .directory import Directory, write_durably
from .library import (
    MARK,
    TEXT_FILE,
    checkpoint_documents,
    find,
    in_folder,
    is_marked,
    own_folder,
    places_for,
    spare_name,
)

log = logging.getLogger(__name__)


def begin_saving(directory: Directory, name: str, document: dict[str, Any], text: bytes | None, is_read: bool) -> bool:
    """Moves `directory` to the document's folder, locks it and writes the text. Returns whether to write the cache.

    What this job has not read is set aside, unless it is the same document. That may already be as complete.
    """
    state_dir, text_name = directory.path.parent, document.get("text", {}).get("file", "")
    directory.path = own_folder(state_dir, name)
    directory.lock()
    stored = in_folder(directory.path)
    is_same = stored and text_name and all(stored.document.get(key) == document[key] for key in ("text", "model"))
    if stored and not (is_read or is_same):
        place, aside = directory.path, dated_name(directory.path.name[:200])
        directory.rename(state_dir / aside)
        log.warning("an earlier document %r, which this job has not used, is now named %r", name, aside)
        directory.path = place
        directory.lock()
    if not is_marked(directory.path):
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
    if is_marked(place := directory.path):
        write_durably(place / MARK, place.name.encode())
        directory.rename(place.with_name(spare_name(place.name)))
        directory.path = place
        directory.lock()


def _remove_texts(path: Path, but: str | None = None) -> None:
    for name in filter(TEXT_FILE.fullmatch, os.listdir(path)):
        if name != but:
            (path / name).unlink()


def remove(state_dir: Path, name: str) -> bool:
    """Returns whether there was such a document. A snapshot saved by hand goes only if nothing else has the name."""
    try:
        if in_checkpoint := name in checkpoint_documents(state_dir):
            _remove_from_checkpoint(Directory(state_dir / CHECKPOINT), name)
        if remove_own_folder(state_dir, name) or in_checkpoint:
            return True
        if stored := find(state_dir, name):
            _remove_folder(Directory(stored.path))
        return stored is not None
    except OSError as error:
        raise SnapshotError(f"cannot remove {error.filename} ({error.strerror})") from error


def remove_own_folder(state_dir: Path, name: str) -> bool:
    if path := next(filter(is_marked, places_for(state_dir, name)), None):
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
        entries = manifest_json.parse(directory.read_manifest(), directory.manifest_path)
        directory.publish(manifest.selected(entries, lambda entry: entry.name != name))


@contextlib.contextmanager
def _locked(directory: Directory) -> Iterator[None]:
    directory.lock()
    try:
        yield
    finally:
        directory.unlock()
