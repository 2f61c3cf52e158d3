"""Records calls of product.c, so that a model's step can repeat them without the work of describing them."""

import functools
import struct
from collections.abc import Callable

from ..product import OPERANDS, Operands, ProductShape
from . import library
from .attend import INSTRUCTION_SETS

SHAPE = struct.Struct(f"{len(ProductShape._fields)}i")


class RecordedKernels:
    """It has the methods of the GPU's `ModelKernels`. In place of a stream they take a list, and append to that."""

    def __init__(self, instruction_set: str, threads: int) -> None:
        self._machine = INSTRUCTION_SETS.index(instruction_set), threads

    def product(self, calls: list[Callable[[], object]], shape: ProductShape, given: Operands) -> None:
        calls.append(functools.partial(_product, SHAPE.pack(*shape), OPERANDS.pack(*given.fields()), *self._machine))

    def head_norm(
        self, calls: list[Callable[[], object]], dtype: int, head_dim: int, grid: tuple[int, int], *fields: float
    ) -> None:
        calls.append(lambda: library().td_head_norm(dtype, head_dim, *grid, *fields))

    def route(self, calls: list[Callable[[], object]], tokens: int, experts: int, top_k: int, *fields: int) -> None:
        calls.append(lambda: library().td_route(tokens, experts, top_k, *fields))


def _product(*arguments: object) -> None:
    if library().td_product(*arguments):
        raise MemoryError("no memory for a product's workspace")
