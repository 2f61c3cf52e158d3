"""The manifest as a file: writes its JSON, and checks every field of what it reads."""

import json
import re
from typing import Any

import xxhash

from .. import checks
from ..api.geometry import MAX_HEADS, MAX_TOKENS, Geometry
from ..api.marks import MOST_MARKS
from ..api.metadata import metadata_text
from ..errors import InvalidRequest, SnapshotError
from ..kernels.abi import PAGE_TOKENS
from .manifest import Entry, Layer, MarkEntry, Run, marks_of

FORMAT = 3  # Format 2 added layers that differ in heads or dims, and 3 added marks.
MAX_BYTES = 1 << 30
MAX_PAGES = MAX_TOKENS // PAGE_TOKENS
PART_NAME = re.compile(r"[0-9a-f]{16}-[0-9]{1,9}-[0-9]{1,9}\.safetensors")


def encode(entries: list[Entry]) -> bytes:
    """Encodes one sequence at a time, because one long JSON call would hold the GIL and stall the server's thread."""
    texts = [(json.dumps(fields, default=vars), _canonical(fields)) for fields in map(_plain, entries)]
    digest = xxhash.xxh3_64_hexdigest(f"[{','.join(canonical for _, canonical in texts)}]".encode())
    sequences = ", ".join(text for text, _ in texts)
    # Where an older format can say it all, it is written, so that older versions can read the snapshot too.
    version = max((3 if e.marks else 2 if len(set(e.geometry.shapes)) > 1 else 1 for e in entries), default=1)
    return f'{{"format": {version}, "checksum": "{digest}", "sequences": [{sequences}]}}'.encode()


def _plain(entry: Entry) -> dict[str, Any]:
    fields = vars(entry) | {"geometry": entry.geometry.as_dict(), "metadata": json.loads(entry.metadata)}
    marks = [
        {key: _plain(value) if isinstance(value, Entry) else value for key, value in vars(mark).items()}
        for mark in fields.pop("marks")
    ]
    return fields | {"marks": marks} if marks else fields


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=vars)


def checksum(sequences: Any) -> str:
    return xxhash.xxh3_64_hexdigest(_canonical(sequences).encode())


def parse(text: bytes, path: object) -> list[Entry]:
    try:
        content = json.loads(text)
        if (found := checks.integer("format", content["format"], 1, 1 << 30)) > FORMAT:
            raise SnapshotError(f"{path} has format {found}, and this treedecode reads up to {FORMAT}: upgrade it")
        if content["checksum"] != checksum(content["sequences"]):
            raise ValueError("its checksum does not match")
        entries = [_entry(**fields) for fields in _list(content["sequences"])]
        _check_together(entries)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise SnapshotError(f"{path} is damaged ({checks.printable(reason)}): use a good copy") from error
    return entries


def _list(values: Any) -> list[Any]:
    if type(values) is not list:
        raise InvalidRequest(f"{checks.shown(values)} is not a list")
    return values


def _entry(name: Any, geometry: Any, metadata: Any, first_rank: Any, layers: Any, marks: Any = None) -> Entry:
    shape = Geometry.parse(**geometry)
    if len(_list(layers)) != shape.layers:
        raise ValueError(f"it lists {len(layers)} of {shape.layers} layers")
    name, first_rank = None if name is None else checks.name(name), checks.integer("first_rank", first_rank, 0, 1 << 30)
    entry = Entry(name, shape, metadata_text(metadata), first_rank, [_layer(**fields) for fields in layers])
    by_layer = zip(shape.shapes, entry.layers, strict=True)
    if any(sizes.kv_heads % run.head_groups for sizes, layer in by_layer for run in layer.runs):
        raise ValueError("a run's head groups do not divide the KV heads")
    entry.marks = [_mark(entry, **fields) for fields in ([] if marks is None else _list(marks))]
    lengths = [mark.length for mark in entry.marks]
    if lengths != sorted(set(lengths)) or len(lengths) > MOST_MARKS:
        raise ValueError("its marks are out of order or too many")
    return entry


def _mark(owner: Entry, number: Any, length: Any, windows: Any, state: Any) -> MarkEntry:
    length = checks.integer("a mark's length", length, 0, min(layer.length for layer in owner.layers))
    held = (None if fields is None else _entry(**fields) for fields in (windows, state))
    mark = MarkEntry(checks.integer("a mark's number", number, 0, 1 << 30), length, *held)
    if any(entry.marks or any(layer.shares for layer in entry.layers) for entry in mark.entries):
        raise ValueError("a mark has marks or shared layers")
    found = mark.windows and (mark.windows.geometry, [layer.length for layer in mark.windows.layers])
    retain = owner.geometry.retain
    if found != (retain and (owner.geometry, [length if count else 0 for count in retain])):
        raise ValueError("a mark does not hold the layers that drop tokens")
    return mark


def _layer(length: Any, kept_from: Any, runs: Any, shares: Any) -> Layer:
    length = checks.integer("length", length, 0, MAX_TOKENS)
    layer = Layer(length, checks.integer("kept_from", kept_from, 0, length), [_run(**run) for run in _list(runs)])
    if shares is not None:
        index, tokens = _list(shares)
        layer.shares = checks.integer("shares", index, 0, 1 << 30), checks.integer("shares", tokens, kept_from, length)
    earlier_start, covered = -1, layer.pages.start
    for run in layer.runs:
        if not earlier_start < run.start <= covered:
            raise ValueError("its runs are out of order or leave a gap")
        earlier_start, covered = run.start, run.start + run.pages
    if covered < layer.pages.stop:
        raise ValueError("its runs end before a layer does")
    return layer


def _run(stem: Any, start: Any, pages: Any, checksums: Any, head_groups: Any = 1) -> Run:
    start, pages = checks.integer("start", start, 0, MAX_PAGES), checks.integer("pages", pages, 1, MAX_PAGES)
    run = Run(stem, start, pages, _list(checksums), checks.integer("head_groups", head_groups, 1, MAX_HEADS))
    if not PART_NAME.fullmatch(run.file_name(0)) or not 0 < run.period <= pages or len(checksums) % head_groups:
        raise ValueError(f"the run {checks.shown(stem)} has a wrong name or number of parts")
    return run


def _check_together(entries: list[Entry]) -> None:
    if len({entry.name for entry in entries}) < len(entries):
        raise ValueError("two sequences have one name")
    marks = {mark.number: mark for mark in marks_of(entries)}
    if any(mark != marks[mark.number] for entry in entries for mark in entry.marks):
        raise ValueError("two marks have one number")
    for index, entry in enumerate(entries):
        for number, layer in enumerate(entry.layers):
            if not layer.shares:
                continue
            other, tokens = layer.shares
            theirs = (
                entries[other].layers[number] if entries[other:] and entries[other].geometry == entry.geometry else None
            )
            if not theirs or (theirs.order, other) >= (layer.order, index) or theirs.length < tokens:
                raise ValueError("a layer shares tokens that no earlier one has")
