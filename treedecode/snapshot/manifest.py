"""The manifest: which sequences a snapshot holds, and which files hold their pages."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from ..api.geometry import MAX_TOKENS, Geometry
from ..api.marks import Point, reach_of
from ..cache.record import Record
from ..kernels.abi import PAGE_TOKENS
from ..kernels.layout import divide_up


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
