"""Shows a text's loss against the position, as lines of text and as a figure."""

import itertools
from typing import NamedTuple

import numpy as np

FIRST_SPAN, BAR_COLUMNS = 64, 40


class Span(NamedTuple):
    first: int
    last: int
    loss: float


def loss_by_position(losses: np.ndarray) -> list[Span]:
    """`losses` begin at position 1. Each span is as long as all before it, since context pays off by ratios."""
    edges = [
        0,
        *(FIRST_SPAN << power for power in range(32) if 1.25 * (FIRST_SPAN << power) < len(losses)),
        len(losses),
    ]
    return [Span(start + 1, stop, losses[start:stop].mean(dtype=float)) for start, stop in itertools.pairwise(edges)]


def loss_lines(spans: list[Span]) -> list[str]:
    largest, lines = max(span.loss for span in spans), [f"{'positions':>22}    loss"]
    for first, last, loss in spans:
        bar = "#" * round(BAR_COLUMNS * loss / largest) if 0 < largest < np.inf else ""
        lines.append(f"{f'{first:,} to {last:,}':>22} {loss:7.3f}  {bar}")
    return lines


def draw_loss(spans: list[Span], model: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.stairs([span.loss for span in spans], [1, *(span.last + 1 for span in spans)], baseline=None)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="position in the text (tokens)", ylabel="mean loss (nats)")
    axes.set_title(model, parse_math=False)
    figure.savefig(path, dpi=150)
