"""Chooses the kernels for a step."""

import enum

from ..abi import WIDE_DIM
from ..layout import Layout
from .prefill_variants import has_prefill
from .variants import Gpu, most_unit_rows, uses_tensor_cores


class Path(enum.Enum):
    DECODE = enum.auto()  # attend.cu does all.
    STRIPED = enum.auto()  # It leaves a state for each stripe of a reproducible sequence.
    PREFILL = enum.auto()  # A prefill kernel does all for one sequence.
    RUNS = enum.auto()  # A prefill kernel reads the runs of a batch, and attend.cu the rest.


def choose_path(gpus: set[Gpu], portable: bool, layout: Layout, head_rows: tuple[int, ...], shares_pages: bool) -> Path:
    """`head_rows` has each sequence's query rows per KV head. `gpus` are those of all ranks, because they must cut a
    long call alike."""
    if layout.striped:
        return Path.STRIPED
    # Widening the codes of a wide head takes a prefill kernel as long as three passes take attend.cu.
    passes = 3 if layout.quantized and max(layout.stored_dims) > WIDE_DIM else 1
    reads_again = shares_pages or max(head_rows) > passes * most_unit_rows(layout)
    if not (reads_again and all(uses_tensor_cores(layout, gpu, portable) and has_prefill(layout, gpu) for gpu in gpus)):
        return Path.DECODE
    return Path.PREFILL if len(head_rows) == 1 else Path.RUNS
