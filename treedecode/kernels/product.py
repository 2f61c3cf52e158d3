"""Describes a product of a model's fused step, for either device."""

import struct
from typing import NamedTuple

PLAIN, QKV, GATED, RESIDUAL = range(4)
OPERANDS = struct.Struct("12Q7if")


class ProductShape(NamedTuple):
    kind: int
    dtype: int
    columns: int
    batch: int
    norm: bool = False
    head_dim: int = 2
    top_k: int = 0


class Operands(NamedTuple):
    """The `Parameters` of product.cuh, and the `Operands` of product.c. Addresses that a kind does not use are 0."""

    weights: tuple[int, ...]
    biases: tuple[int, ...]
    rows: tuple[int, ...]
    x: int
    x_stride: int
    y: int
    y_stride: int
    y_dtype: int
    gain: int = 0
    epsilon: float = 0
    residual: int = 0
    rotations: int = 0
    routes: int = 0
    as_states: bool = False

    def fields(self) -> tuple[float, ...]:
        """Returns them in the order of `OPERANDS`."""
        weights, biases, rows = ((*values, 0, 0)[:3] for values in self[:3])
        addresses = self.x, self.gain, self.residual, self.rotations, self.routes, self.y
        sizes = self.x_stride, self.y_stride, self.y_dtype, self.as_states, self.epsilon
        return *weights, *biases, *addresses, *rows, *sizes
