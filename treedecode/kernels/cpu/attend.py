"""Launches attend.c, weights.c and store.c, and finishes states on the host."""

import struct
from typing import Any

import numpy as np

from .. import abi
from ..layout import Layout
from . import library

INSTRUCTION_SETS = ("portable", "avx2", "avx512")
STEP, WORK, MASKING, OUTPUT, WEIGHTS = map(struct.Struct, (abi.STEP, abi.WORK, abi.MASKING, abi.OUTPUT, abi.WEIGHTS))


def supported_instruction_sets() -> tuple[str, ...]:
    """Returns the instruction sets that this CPU supports, from the slowest to the fastest."""
    return INSTRUCTION_SETS[: library().td_best_instruction_set() + 1]


def attend(
    layout: Layout,
    step: tuple[Any, ...],
    works: list[tuple[int, ...]],
    maskings: list[tuple[int, ...]],
    instruction_set: str,
    threads: int,
    states: int,
    stripes: int = 0,
) -> None:
    """`maskings` is empty or has one for each work. With `stripes`, the only work has a state for each stripe."""
    packed = (
        b"".join([WORK.pack(*work) for work in works]),
        b"".join([MASKING.pack(*masking) for masking in maskings]) or None,
    )
    code = INSTRUCTION_SETS.index(instruction_set)
    if library().td_attend(STEP.pack(*step), layout.packed, *packed, code, threads, stripes, states):
        raise MemoryError("no memory for the attention kernel's workspace")


def weights(
    layout: Layout,
    step: tuple[Any, ...],
    work: tuple[int, ...],
    masking: tuple[int, ...],
    target: tuple[int, ...],
    hidden: float,
    instruction_set: str,
    threads: int,
) -> None:
    packed = WORK.pack(*work), MASKING.pack(*masking), WEIGHTS.pack(*target)
    code = INSTRUCTION_SETS.index(instruction_set)
    if library().td_weights(STEP.pack(*step), layout.packed, *packed, hidden, code, threads):
        raise MemoryError("no memory for the weights kernel's workspace")


def store(layout: Layout, step: tuple[Any, ...], work: tuple[int, ...], threads: int) -> None:
    library().td_store(STEP.pack(*step), layout.packed, WORK.pack(*work), threads)


def finish(layout: Layout, states: int, tokens: int, heads: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the float32 output and log-sum-exp of the states at the address `states`."""
    out, lse = np.empty((tokens, heads, layout.value_dim), np.float32), np.empty((tokens, heads), np.float32)
    finish_into(layout, states, out, lse, threads=1)
    return out, lse


def finish_into(layout: Layout, states: int, out: np.ndarray, lse: np.ndarray, threads: int) -> None:
    output = OUTPUT.pack(out.ctypes.data, lse.ctypes.data, abi.DTYPE_CODES["float32"], layout.value_dim)
    library().td_finish(states, lse.size, layout.state_width, output, threads)
