"""`bench report`: figures from the benchmarks' TSV files."""

import math
import re
import statistics
import textwrap
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullFormatter

from ...errors import InvalidRequest
from ..harness import OURS, Row
from ..harness.cases import PREFILL_CASES
from .tables import PREDICTED, kind_and_tokens, load

FLOOR = "memory floor"
OUR_COLOUR = "#d55e00"
COLOURS = "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"
MARKERS = "s^vDPX"
UNITS = {"microseconds": ("s", 1e-6), "peak_bytes": ("B", 1), "sent_bytes": ("B", 1)}
FUSION_LABELS = {"tokens": "tokens of one prefill", "batch": "sequences in the batch"}
SCALING_LABELS = {"strong": "ranks that share one cache (strong)", "weak": "ranks with a fixed shard (weak)"}
AXIS_LABELS = {"microseconds": "time", "peak_bytes": "peak memory", "sent_bytes": "sent by a host, per step"}


def draw(directory: Path) -> Iterator[Path]:
    """Draws each figure whose tables are there, and yields its path."""
    for name, (paint, tables) in FIGURES.items():
        paths = [directory / f"{table}.tsv" for table in tables]
        if all(path.exists() for path in paths):
            loaded, figure = [load(path) for path in paths], Figure(layout="constrained")
            paint(figure, [row for rows, _ in loaded for row in rows])
            caption = textwrap.fill(loaded[0][1], int(15 * figure.get_figwidth()))
            figure.supxlabel(caption, fontsize=8, color="grey", parse_math=False)
            figure.savefig(directory / f"{name}.png", dpi=100)
            yield directory / f"{name}.png"


def _grouped(rows: Iterable[Row], field: str) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(getattr(row, field), []).append(row)
    return groups


def _panels(figure: Figure, rows: int, columns: int, height: float = 3.3) -> Any:
    figure.set_size_inches(max(4.2 * columns, 7.5), height * rows + 0.5)
    return figure.subplots(rows, columns, squeeze=False)


def _styles(rows: list[Row]) -> dict[str, dict[str, Any]]:
    others = [method for method in _grouped(rows, "method") if method != OURS]
    styles = {name: {"color": COLOURS[i % 6], "marker": MARKERS[i % 6]} for i, name in enumerate(others)}
    return styles | {OURS: {"color": OUR_COLOUR, "marker": "o", "zorder": 3}}


def _logarithmic(axis: Any, unit: str) -> None:
    low, high = axis.get_view_interval()
    steps = (1,) if high > 100 * low else (1, 2, 5) if high > 5 * low else (1, 1.5, 2, 3, 4, 5, 7)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter(EngFormatter(unit))
    axis.set_minor_formatter(NullFormatter())


def _lines(panel: Any, rows: list[Row], field: str, varied: str, styles: dict[str, dict[str, Any]]) -> None:
    unit, factor = UNITS[field]
    for method, own in _grouped((row for row in rows if getattr(row, field)), "method").items():
        points = [row.size for row in own], [factor * getattr(row, field) for row in own]
        panel.loglog(*points, label=method, markersize=4, **styles[method])
    sizes = sorted({row.size or 0 for row in rows})
    panel.set_xticks(sizes[:: math.ceil(len(sizes) / 5)])
    panel.set_xticks([], minor=True)
    panel.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size:,.0f}"))
    _logarithmic(panel.yaxis, unit)
    panel.set(xlabel=varied, ylabel=AXIS_LABELS[field])
    panel.grid(alpha=0.3)


def _bars(figure: Figure, rows: list[Row]) -> None:
    cases = _grouped(rows, "case")
    figure.set_size_inches(7.5, 0.27 * len(rows) + 0.65 * len(cases) + 0.5)
    panels = figure.subplots(len(cases), squeeze=False, height_ratios=[len(own) for own in cases.values()])[:, 0]
    for panel, (case, own) in zip(panels, cases.items(), strict=True):
        times = [0 if math.isnan(row.microseconds) else 1e-6 * row.microseconds for row in own]
        bars = panel.barh([row.method for row in own], times, color=[_bar_colour(row) for row in own])
        labels = [EngFormatter("s", places=1)(time) if time else row.note for row, time in zip(own, times, strict=True)]
        panel.bar_label(bars, labels, padding=3)
        panel.set(title=case, xticks=[], xlim=(0, 1.2 * max(times) or 1))
        panel.invert_yaxis()


def _bar_colour(row: Row) -> str:
    return OUR_COLOUR if row.method.startswith(OURS) else COLOURS[0]


def _ladder(figure: Figure, rows: list[Row]) -> None:
    ((panel,),) = _panels(figure, 1, 1, 0.4 * len(rows) + 0.7)
    gains = [rows[0].microseconds / row.microseconds for row in rows]
    bars = panel.barh([row.method for row in rows], gains, color=[_bar_colour(row) for row in rows], log=True)
    panel.bar_label(bars, [f"{gain:,.1f}x" for gain in gains], padding=3)
    panel.set(title=f"A decode step at {rows[0].size:,} tokens", xlabel=f"speed-up over {rows[0].method}")
    panel.set_xlim(0.5, 8 * max(gains))
    _logarithmic(panel.xaxis, "")
    panel.invert_yaxis()


def _grid(figure: Figure, rows: list[Row], varied: dict[str, str]) -> None:
    """Draws a row of panels for each case in `varied`, and a column for each quantity measured."""
    fields = [field for field in UNITS if any(getattr(row, field) for row in rows)]
    panels, cases = _panels(figure, len(varied), len(fields)), _grouped(rows, "case")
    for line, (case, label) in zip(panels, varied.items(), strict=True):
        for panel, field in zip(line, fields, strict=True):
            _lines(panel, cases.get(case, []), field, label, _styles(rows))
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)


def _paper(figure: Figure, rows: list[Row]) -> None:
    cases = _grouped(rows, "case")
    projected = [case for case in cases if case.endswith("projected")]
    shown = [case for case in cases if case not in projected[1:-1]]
    for panel, case in zip(_panels(figure, 1, len(shown))[0], shown, strict=True):
        dashes = {"linestyle": "--" if case in projected else "-"}
        _lines(panel, cases[case], "microseconds", "tokens", {m: style | dashes for m, style in _styles(rows).items()})
        panel.set_title(case)
        panel.legend()


def _phases(figure: Figure, rows: list[Row]) -> None:
    sizes = _grouped(rows, "size")
    ((panel,),) = _panels(figure, 1, 1, 0.5 * len(sizes) + 1.3)
    for size, (whole, *phases) in sizes.items():
        shares = {row.method: 100 * row.microseconds / whole.microseconds for row in phases}
        shares["client and socket"], left = max(100 - sum(shares.values()), 0), 0.0
        label = f"{size:,} tokens\n{EngFormatter('s', places=2)(1e-6 * whole.microseconds)}"
        for share, colour in zip(shares.values(), COLOURS, strict=False):
            panel.barh(label, share, left=left, color=colour)
            left += share
    figure.legend(shares, loc="outside upper center", ncols=6, frameon=False, columnspacing=1)
    panel.set(xlabel="% of a round trip", xlim=(0, 100))
    panel.invert_yaxis()


def _kind_of(case: str) -> str:
    named = {"draft": "draft tokens", "forks": "a batch of forks", "latent": "latent decode"}
    other = next((kind for prefix, kind in named.items() if case.startswith(prefix)), "decode")
    return "prefill" if case in PREFILL_CASES else other


def _roofline(figure: Figure, rows: list[Row]) -> None:
    """The roofs are the fastest plain read and the matrix product, where those were measured."""
    figure.set_size_inches(10, 5.5)
    panel = figure.subplots()
    points = [
        (row, row.flops / row.read_bytes, 1e6 * row.flops / row.microseconds)
        for row in rows
        if row.flops and row.read_bytes
    ]
    kinds: dict[str, list[tuple[float, float]]] = {}
    for row, intensity, speed in (point for point in points if point[0].method == OURS):
        kinds.setdefault(_kind_of(row.case), []).append((intensity, speed))
    for (kind, own), marker, colour in zip(kinds.items(), MARKERS, COLOURS, strict=False):
        panel.loglog(*zip(*own, strict=True), marker, color=colour, label=kind, zorder=3)
    bandwidth = max((speed / intensity for row, intensity, speed in points if row.method == "plain read"), default=0)
    peak = max((speed for row, _, speed in points if row.method == "matrix product"), default=0)
    if bandwidth and peak:
        ends = [0.5, peak / bandwidth, 2 * max(intensity for _, intensity, _ in points)]
        roofs = f"read at {EngFormatter('B/s', 1)(bandwidth)},\nproduct at {EngFormatter('FLOP/s', 0)(peak)}"
        panel.loglog(ends, [min(peak, bandwidth * end) for end in ends], color="black", label=roofs)
    _logarithmic(panel.xaxis, "")
    _logarithmic(panel.yaxis, "FLOP/s")
    panel.set(title="Decode and prefill", xlabel="FLOP per byte needed")
    figure.legend(loc="outside right upper", frameon=False)
    panel.grid(alpha=0.3)


def _short(tokens: float, _: Any = None) -> str:
    unit, name = next((unit, name) for unit, name in ((1 << 20, "M"), (1 << 10, "K"), (1, "")) if tokens % unit == 0)
    return f"{tokens // unit:,.0f}{name}"


def _context(figure: Figure, rows: list[Row]) -> None:
    """A table may join several runs, so a point that was measured more than once shows the median."""
    points = []
    for method, own in _grouped((row for row in rows if _is_token_time(row)), "method").items():
        name = f"transformers, {method}" if "Cache" in method else method
        for case, repeats in _grouped(own, "case").items():
            median = statistics.median(row.microseconds for row in repeats)
            points.append(Row(case, name, median, size=kind_and_tokens(repeats[0])[1]))
    if not points:
        raise InvalidRequest("model.tsv has no time per token: let `treedecode bench model` finish")
    points.sort(key=lambda row: (row.size, -row.microseconds))  # The legend then has the order of the lines.
    styles = _styles([row for row in points if row.method != FLOOR])
    styles[FLOOR] = {"color": "black", "linestyle": "--", "linewidth": 1, "marker": "_"}
    figure.set_size_inches(9, 4.5)
    panel = figure.subplots()
    _lines(panel, points, "microseconds", "tokens of context", styles)
    panel.set_xticks(sorted({row.size or 0 for row in points}))
    panel.xaxis.set_major_formatter(FuncFormatter(_short))
    panel.set_ylabel("time per token")
    figure.legend(loc="outside right upper", frameon=False)


def _is_token_time(row: Row) -> bool:
    return bool(re.fullmatch(r"token-\d+", row.case)) and row.microseconds > 0


def _nodes(figure: Figure, rows: list[Row]) -> None:
    cases = _grouped((row for row in rows if row.microseconds > 0), "case")
    lengths = sorted({tokens for _, tokens in map(kind_and_tokens, rows)})
    styles = _styles([]) | {PREDICTED: {"color": COLOURS[0], "marker": "s", "linestyle": "--"}}
    panels = _panels(figure, 2, len(lengths))
    for line, kind in zip(panels, ("token", "prefill"), strict=True):
        for panel, length in zip(line, lengths, strict=True):
            panel.set_title(f"A {kind}, with {length:,} of context")
            if own := cases.get(f"{kind}-{length}"):
                _lines(panel, own, "microseconds", "nodes", styles)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)


FIGURES: dict[str, tuple[Callable[[Figure, list[Row]], None], list[str]]] = {
    **{table: (_bars, [table]) for table in ("kernel", "prefill", "combine", "model", "serve")},
    "context": (_context, ["model"]),
    "nodes": (_nodes, ["nodes"]),
    "ladder": (_ladder, ["ladder"]),
    "fusion": (partial(_grid, varied=FUSION_LABELS), ["fusion"]),
    "roofline": (_roofline, ["kernel", "prefill"]),
    "scaling": (partial(_grid, varied=SCALING_LABELS), ["scaling"]),
    "paper": (_paper, ["paper"]),
    "phases": (_phases, ["phases"]),
}
