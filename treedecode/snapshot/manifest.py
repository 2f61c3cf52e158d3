"""The manifest: which sequences a snapshot holds, and which files hold their pages."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from .. import checks
from ..api.geometry import MAX_HEADS, MAX_TOKENS, Geometry
from ..api.marks import MOST_MARKS, Point, reach_of
from ..api.metadata import metadata_text
from ..cache.record import Record
from ..errors import InvalidRequest, SnapshotError
from ..kernels.abi import PAGE_TOKENS
from ..kernels.layout import divide_up

FORMAT = 3  # Format 2 added layers that differ in heads or dims, and 3 added marks.
MAX_BYTES = 1 << 30
MAX_PAGES = MAX_TOKENS // PAGE_TOKENS
PART_NAME = re.compile(r"[0-9a-f]{16}-[0-9]{1,9}-[0-9]{1,9}\.safetensors")


@dataclass
class Run:
    """The pages of one layer that were written together, from page `start` on. Each head group has `period` parts,
    and its pages go to them round-robin. Each part has a checksum."""

    stem: str
    start: int
    pages: int
    checksums: list[str]
    head_groups: int = 1

    @property
    def period(self) -> int:
        return len(self.checksums) // self.head_groups

    def file_name(self, part: int) -> str:
        return f"{self.stem}-{part}.safetensors"

    def files(self) -> set[str]:
        return {self.file_name(part) for part in range(len(self.checksums))}

    def pages_of(self, part: int) -> range:
        return range(self.start + part % self.period, self.start + self.pages, self.period)


@dataclass
class Layer:
    length: int
    kept_from: int
    runs: list[Run]  # Each run supplies the pages up to the start of the next.
    shares: tuple[int, int] | None = None  # The index of a sequence, and the length of the prefix shared with it.

    @property
    def pages(self) -> range:
        return range(self.kept_from // PAGE_TOKENS, divide_up(self.length, PAGE_TOKENS))

    @property
    def order(self) -> tuple[int, int]:
        """The sort key for loading. A layer may share a prefix only with an earlier one, which holds all of it."""
        return self.kept_from, -self.length

    def served_pages(self) -> Iterator[tuple[Run, range]]:
        """Yields each run with the layer's pages that are read from it."""
        stops = [*(run.start for run in self.runs[1:]), self.pages.stop]
        for run, stop in zip(self.runs, stops, strict=False):
            yield run, range(max(run.start, self.pages.start), stop)


@dataclass
class MarkEntry:
    number: int  # Sequences that share a mark list it with the same number.
    length: int
    windows: "Entry | None"
    state: "Entry | None"

    @property
    def entries(self) -> list["Entry"]:
        return [entry for entry in (self.windows, self.state) if entry]


@dataclass
class Entry:
    name: str | None
    geometry: Geometry
    metadata: str
    first_rank: int
    layers: list[Layer]
    marks: list[MarkEntry] = field(default_factory=list)

    @classmethod
    def of(cls, record: Record) -> "Entry":
        """Describes a sequence. Its layers get their runs later, when the save is planned."""
        layers = [Layer(shard.length, shard.held_from, []) for shard in record.by_layer]
        return cls(record.name, record.geometry, record.metadata, record.shards[0].placement.first_rank, layers)

    @property
    def reach(self) -> int:
        return reach_of(self.geometry, [layer.kept_from for layer in self.layers])

    def points(self) -> list[Point]:
        """Returns what `marks.points` would for the loaded sequence."""
        marks = [Point(mark.length, mark.windows.reach if mark.windows else 0) for mark in self.marks]
        return [*marks, Point(min(layer.length for layer in self.layers), self.reach)]


def marks_of(entries: list[Entry]) -> list[MarkEntry]:
    """Lists a shared mark once."""
    return list({mark.number: mark for entry in entries for mark in entry.marks}.values())


def with_marked(entries: list[Entry]) -> list[Entry]:
    """Appends the sequences that the marks hold."""
    return entries + [entry for mark in marks_of(entries) for entry in mark.entries]


def files_of(entries: list[Entry]) -> set[str]:
    layers = (layer for entry in with_marked(entries) for layer in entry.layers)
    return {name for layer in layers for run in layer.runs for name in run.files()}


def selected(entries: list[Entry], is_wanted: Callable[[Entry], bool]) -> list[Entry]:
    """A layer's runs hold all its pages, so it can do without a sequence that it shares some with."""
    places = {old: new for new, old in enumerate(index for index, entry in enumerate(entries) if is_wanted(entry))}
    if len(places) == len(entries):
        return entries
    chosen = [alone(entries[index]) for index in places]
    # For each old layer, this has the chosen sequence that holds most of its tokens, and how many.
    heirs: dict[tuple[int, int], tuple[int, int]] = {}
    for index, number in (pair for pair in loading_order(entries) if pair[0] in places):
        layer, own = chosen[places[index]].layers[number], entries[index].layers[number]
        link: tuple[int, int] | None = index, own.length
        most = own.kept_from
        while link:
            (holder, tokens), heir = link, heirs.get((link[0], number))
            if heir and (shared := min(tokens, heir[1])) > most:
                layer.shares, most = (heir[0], shared), shared
            if not heir or tokens > heir[1]:
                heirs[holder, number] = places[index], tokens
            shares = entries[holder].layers[number].shares
            link = shares and (shares[0], min(tokens, shares[1]))
    return chosen


def alone(entry: Entry, tokens: int | None = None) -> Entry:
    """Returns a copy that shares nothing, with only so many tokens."""
    layers, tokens = [], MAX_TOKENS if tokens is None else tokens
    windows = next((mark.windows for mark in entry.marks if mark.length >= tokens), None)
    for number, layer in enumerate(entry.layers):
        if windows and windows.layers[number].length:
            layer = windows.layers[number]
        length = min(tokens, layer.length)
        layers.append(Layer(length, layer.kept_from, [run for run in layer.runs if run.start * PAGE_TOKENS < length]))
    return replace(entry, layers=layers, marks=[mark for mark in entry.marks if mark.length <= tokens])


def loading_order(entries: list[Entry]) -> list[tuple[int, int]]:
    """Returns all layers as (sequence index, layer number), with each shared prefix before the layers that use it."""
    keyed = [(layer.order, i, number) for i, entry in enumerate(entries) for number, layer in enumerate(entry.layers)]
    return [(index, number) for _, index, number in sorted(keyed)]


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
