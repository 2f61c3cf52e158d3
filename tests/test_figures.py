"""The figure of the time per token shows what a table of `bench model` holds."""

import math

import pytest
from support import command_line

from treedecode.bench.harness import Row
from treedecode.bench.reporting import tables

figures = pytest.importorskip("treedecode.bench.reporting.figures", exc_type=ModuleNotFoundError)
ROWS = [
    Row("token-1048576", "treedecode", 50e3),
    Row("token-4096", "treedecode", 6e3),
    *(Row("token-4096", "memory floor", time) for time in (4e3, 5e3, 9e3)),
    Row("token-4096", "DynamicCache, flash", 20e3),
    Row("token-1048576", "DynamicCache, flash", math.nan, note="out of memory"),
    Row("prefill-4096", "treedecode", 1e5),
]


def test_each_method_is_a_line_over_the_context(tmp_path):
    figure = figures.Figure()
    figures.FIGURES["context"][0](figure, ROWS)
    (panel,) = figure.axes
    assert {line.get_label(): line.get_xydata().round(6).tolist() for line in panel.lines} == {
        "transformers, DynamicCache, flash": [[4096, 0.02]],
        "treedecode": [[4096, 0.006], [1 << 20, 0.05]],
        "memory floor": [[4096, 0.005]],
    }
    assert [label.get_text() for label in panel.get_xticklabels()] == ["4K", "1M"]
    tables.save(ROWS, "a machine", tmp_path / "model.tsv")
    command_line("bench", "report", tmp_path)
    assert {path.name for path in tmp_path.glob("*.png")} == {"context.png", "model.png"}
