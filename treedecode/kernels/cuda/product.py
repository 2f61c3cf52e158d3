"""Launches the kernels of a model's step other than attention."""

import functools
import struct

from ..abi import ARRAY
from ..layout import divide_up
from ..product import GATED, OPERANDS, Operands, ProductShape
from .compiler import SOURCES
from .launch import Kernel, current_gpu
from .product_variants import choose_product, most_tokens

HEAD_NORM, GATE, ROUTE = map(struct.Struct, ("4Q2if0q", "QQi0q", "QQi0q"))
EMBED, GREEDY, DELTA_RULE = map(struct.Struct, ("6Q4if0q", "3Q2i", 5 * ARRAY + "QQ2i"))


class ModelKernels:
    """The `fields` that a method takes are those of its kernel's `Parameters`."""

    def __init__(self) -> None:
        self._gpu, self._kernel = current_gpu(), functools.cache(self._new_kernel)

    def _new_kernel(self, name: str, size: int, **defines: int) -> Kernel:
        return Kernel(self._gpu, SOURCES / f"{name}.cu", name, defines, size)

    def most_tokens(self, dtype: int) -> int:
        """Returns the largest batch that `product` takes, unless it is one of experts."""
        return most_tokens(dtype, self._gpu)

    def product(self, stream: int, shape: ProductShape, given: Operands) -> None:
        name, defines = choose_product(shape, sum(given.rows), self._gpu)
        kernel = self._kernel(name, OPERANDS.size, **defines)
        OPERANDS.pack_into(kernel.parameters, 0, *given.fields())
        routes = 1 if not shape.top_k else shape.batch * (shape.top_k if shape.kind == GATED else 1)
        if blocks := divide_up(sum(given.rows), defines["ROWS"]):
            kernel.launch(stream, (blocks, routes, 1), defines["THREADS"], start_early=True)

    def embed(self, stream: int, dtype: int, head_dim: int, tokens: int, *fields: float) -> None:
        kernel = self._kernel("embed", EMBED.size, DTYPE=dtype, HEAD_DIM=head_dim)
        EMBED.pack_into(kernel.parameters, 0, *fields)
        kernel.launch(stream, (tokens, 1, 1), 512)

    def greedy(self, stream: int, dtype: int, rows: int, *fields: int) -> None:
        kernel = self._kernel("greedy", GREEDY.size, DTYPE=dtype, HEAD_DIM=2)
        GREEDY.pack_into(kernel.parameters, 0, *fields)
        kernel.launch(stream, (rows, 1, 1), 1024)

    def head_norm(self, stream: int, dtype: int, head_dim: int, grid: tuple[int, int], *fields: float) -> None:
        """`grid` counts the query and key heads, and the tokens."""
        kernel = self._kernel("head_norm", HEAD_NORM.size, DTYPE=dtype, HEAD_DIM=head_dim)
        HEAD_NORM.pack_into(kernel.parameters, 0, *fields)
        kernel.launch(stream, (*grid, 1), 32, start_early=True)

    def gate(self, stream: int, dtype: int, tokens: int, both: int, y: int, width: int) -> None:
        kernel, vectors = self._kernel("gate", GATE.size, DTYPE=dtype, HEAD_DIM=2), width // (8 if dtype else 4)
        GATE.pack_into(kernel.parameters, 0, both, y, vectors)
        if vectors:
            kernel.launch(stream, (divide_up(vectors, 128), tokens, 1), 128)

    def delta_rule(self, stream: int, dtype: int, state_shape: tuple[int, ...], *fields: int) -> None:
        sequences, heads, key_dim, value_dim = state_shape
        kernel = self._kernel("delta_rule", DELTA_RULE.size, DTYPE=dtype, HEAD_DIM=key_dim)
        DELTA_RULE.pack_into(kernel.parameters, 0, *fields)
        kernel.launch(stream, (divide_up(value_dim, 32), heads, sequences), 256)

    def route(self, stream: int, tokens: int, experts: int, top_k: int, *fields: int) -> None:
        kernel = self._kernel("route", ROUTE.size, DTYPE=0, HEAD_DIM=2, EXPERTS=experts, TOP_K=top_k)
        ROUTE.pack_into(kernel.parameters, 0, *fields)
        kernel.launch(stream, (tokens, 1, 1), 32, start_early=True)


@functools.cache
def model_kernels(device: int) -> ModelKernels:
    """`device` must be the current one."""
    return ModelKernels()
