"""The manifest: which sequences a snapshot holds, and which files hold their pages."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import xxhash

from .. import checks
from ..api.geometry import MAX_HEADS, MAX_TOKENS, Geometry
from ..api.metadata import metadata_text
from ..cache.record import Record
from ..errors import InvalidRequest, SnapshotError
from ..kernels.abi import PAGE_TOKENS
from ..kernels.layout import divide_up

FORMAT = 1
MAX_BYTES = 1 << 30
MAX_PAGES = MAX_TOKENS // PAGE_TOKENS
PART_NAME = re.compile(r"[0-9a-f]{16}-[0-9]{1,9}-[0-9]{1,9}\.safetensors")


@dataclass
class Run:
    """The pages of one layer that were written together, from page `start` on. They are dealt round some parts, and
    that for each head group in turn. Each part has a checksum."""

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
    runs: list[Run]  # each serves until the next one starts
    shares: tuple[int, int] | None = None  # a sequence's index, and how many first tokens are those of its layer

    @property
    def pages(self) -> range:
        return range(self.kept_from // PAGE_TOKENS, divide_up(self.length, PAGE_TOKENS))

    @property
    def order(self) -> tuple[int, int]:
        """A layer shares with one that sorts before it, which therefore holds all that they have in common."""
        return self.kept_from, -self.length

    def served_pages(self) -> Iterator[tuple[Run, range]]:
        """Each run, and the layer's pages that are read from it."""
        stops = [*(run.start for run in self.runs[1:]), self.pages.stop]
        for run, stop in zip(self.runs, stops, strict=False):
            yield run, range(max(run.start, self.pages.start), stop)


@dataclass
class Entry:
    name: str | None
    geometry: Geometry
    metadata: str
    first_rank: int
    layers: list[Layer]

    @classmethod
    def of(cls, record: Record) -> "Entry":
        """With layers that have no runs yet."""
        layers = [Layer(shard.length, shard.held_from, []) for shard in record.shards]
        return cls(record.name, record.geometry, record.metadata, record.shards[0].placement.first_rank, layers)


def files_of(entries: list[Entry]) -> set[str]:
    return {name for entry in entries for layer in entry.layers for run in layer.runs for name in run.files()}


def loading_order(entries: list[Entry]) -> list[tuple[int, int]]:
    """Every layer, as the index of its sequence and its number."""
    keyed = [(layer.order, i, number) for i, entry in enumerate(entries) for number, layer in enumerate(entry.layers)]
    return [(index, number) for _, index, number in sorted(keyed)]


def encode(entries: list[Entry]) -> bytes:
    """Goes sequence by sequence, because the JSON encoder keeps the interpreter from the thread that serves clients."""
    plain = (
        vars(entry) | {"geometry": entry.geometry.as_dict(), "metadata": json.loads(entry.metadata)}
        for entry in entries
    )
    texts = [(json.dumps(fields, default=vars), _canonical(fields)) for fields in plain]
    digest = xxhash.xxh3_64_hexdigest(f"[{','.join(canonical for _, canonical in texts)}]".encode())
    sequences = ", ".join(text for text, _ in texts)
    return f'{{"format": {FORMAT}, "checksum": "{digest}", "sequences": [{sequences}]}}'.encode()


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


def _entry(name: Any, geometry: Any, metadata: Any, first_rank: Any, layers: Any) -> Entry:
    shape = Geometry.parse(**geometry)
    if len(_list(layers)) != shape.layers:
        raise ValueError(f"it lists {len(layers)} of {shape.layers} layers")
    name, first_rank = None if name is None else checks.name(name), checks.integer("first_rank", first_rank, 0, 1 << 30)
    entry = Entry(name, shape, metadata_text(metadata), first_rank, [_layer(**fields) for fields in layers])
    if any(shape.kv_heads % run.head_groups for layer in entry.layers for run in layer.runs):
        raise ValueError("a run's head groups do not divide the KV heads")
    return entry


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
