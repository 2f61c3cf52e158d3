"""`treedecode documents` lists, shows and removes the documents of a state directory or of a running service."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import checks
from ..errors import Error, InvalidRequest, NotFound, SnapshotError
from ..questions.question import Source
from ..service.client import Client
from ..service.client.discovery import open_channel
from ..sizes import format_size
from ..snapshot import library, library_changes
from ..snapshot.library import Stored
from . import flags
from .control import TIMEOUT_SECONDS
from .output import err, out, print_table, reporting_errors

app = typer.Typer(help="List, show and remove stored documents.", no_args_is_help=True)
Name = Annotated[str, typer.Argument(help="The document's name.")]
StateDir = Annotated[str | None, typer.Option(help="The state directory.", show_default="a running service's")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SHOWN_CHARACTERS = 200


class Shelf:
    """A service has documents in its memory, and in its state directory if it has one."""

    def __init__(self, state_dir: Path | None, service: Client | None = None, named: Sequence[Any] = ()) -> None:
        self.state_dir, self._service, self._named = state_dir, service, named

    def _in_memory(self) -> dict[str, dict[str, Any]]:
        found = {}
        for named in self._named:
            with contextlib.suppress(NotFound):
                assert self._service
                if document := library.document_of(json.dumps(self._service.open(named["name"]).metadata)):
                    found[named["name"]] = _described(named["name"], document, named["dtype"], named["bytes"], None)
        return found

    def listed(self) -> list[dict[str, Any]]:
        found = self._in_memory()
        for stored in library.listed(self.state_dir, _warn) if self.state_dir else ():
            try:
                found[stored.name] = _of_stored(stored)
            except SnapshotError as error:
                _warn(error)
        return [found[name] for name in sorted(found)]

    def find(self, name: str) -> tuple[dict[str, Any], Source | None]:
        if stored := self.state_dir and library.find(self.state_dir, name):
            return _of_stored(stored), Source.decode(content) if (content := stored.text_file()) else None
        if described := self._in_memory().get(name):
            return described, None
        raise _missing(name)

    def remove(self, name: str) -> None:
        is_in_memory = name in self._in_memory()
        if self._service and is_in_memory:
            self._service.open(name).free()
        if not ((self.state_dir and library_changes.remove(self.state_dir, name)) or is_in_memory):
            raise _missing(name)


def _warn(error: Error) -> None:
    err.print(f"warning: {error}", soft_wrap=True)


def _missing(name: str) -> NotFound:
    return NotFound(f"there is no document {name!r}: `treedecode documents list` shows those that there are")


def _described(name: str, document: dict[str, Any], dtype: str, size: int, path: Path | None) -> dict[str, Any]:
    return {
        "name": name,
        "model": document["model"]["source"],
        "tokens": document["tokens"],
        "bytes": size,
        "created": document["created"],
        "complete": document["tokens"] >= document.get("text", document)["tokens"],
        "dtype": document["model"]["dtype"],
        "cache_dtype": dtype,
        "folder": path and str(path),
    }


def _of_stored(stored: Stored) -> dict[str, Any]:
    return _described(stored.name, stored.document, stored.entry.geometry.dtype, stored.size(), stored.path)


@contextlib.contextmanager
def _shelf(state_dir: str | None, endpoint: str | None) -> Iterator[Shelf]:
    if state_dir is not None:
        if endpoint is not None:
            raise InvalidRequest("give either --state-dir or --endpoint")
        if not (folder := checks.path("--state-dir", state_dir)).is_dir():
            raise InvalidRequest(f"there is no state directory {folder}")
        yield Shelf(folder)
        return
    channel = open_channel(endpoint, None, TIMEOUT_SECONDS)
    with Client(channel) as service:
        if (named := service.stats().get("state_dir")) and not Path(named).is_dir():
            err.print(f"warning: this machine cannot see the service's state directory {named}", soft_wrap=True)
        yield Shelf(Path(named) if named and Path(named).is_dir() else None, service, channel.call("describe"))


@app.command("list")
@reporting_errors
def list_documents(state_dir: StateDir = None, endpoint: flags.Endpoint = None, as_json: AsJson = False) -> None:
    """List the documents."""
    with _shelf(state_dir, endpoint) as shelf:
        found = shelf.listed()
    if as_json:
        print(json.dumps(found, indent=2))
    elif not found:
        out.print("there are no documents")
    else:
        print_table(["name", "model", "tokens", "size", "created"], map(_row, found))


def _row(document: dict[str, Any]) -> list[str]:
    tokens = f"{document['tokens']:,}" + ("" if document["complete"] else " so far")
    cells = document["name"], document["model"], tokens, format_size(document["bytes"]), document["created"]
    return [checks.printable(str(cell)) for cell in cells]


@app.command()
@reporting_errors
def show(
    name: Name,
    state_dir: StateDir = None,
    endpoint: flags.Endpoint = None,
    as_json: AsJson = False,
    text: Annotated[bool, typer.Option("--text", help="Print its whole text, and nothing else.")] = False,
) -> None:
    """Show how a document was made."""
    with _shelf(state_dir, endpoint) as shelf:
        described, source = shelf.find(checks.name(name))
    if text:
        if as_json or not source:
            raise InvalidRequest("give either --text or --json" if as_json else f"{name!r} was stored without its text")
        sys.stdout.buffer.write(source.text.encode() + b"\n")
        return
    if source:
        made = {key: value for key, value in vars(source).items() if key != "text"}
        described |= made | {"characters": len(source.text), "begins": source.text[:SHOWN_CHARACTERS]}
    if as_json:
        print(json.dumps(described, indent=2))
    else:
        for key, value in described.items():
            out.print(f"{key}: {checks.printable(json.dumps(value, ensure_ascii=False))}", soft_wrap=True)


@app.command()
@reporting_errors
def remove(name: Name, state_dir: StateDir = None, endpoint: flags.Endpoint = None) -> None:
    """Delete a document for good."""
    with _shelf(state_dir, endpoint) as shelf:
        shelf.remove(checks.name(name))
    out.print(f"removed {name!r}", soft_wrap=True)
