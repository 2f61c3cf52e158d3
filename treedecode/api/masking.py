"""The options that hold an array for each sequence: `mask`, `depths` and `blocks`."""

import math
from typing import Any, NamedTuple

from .. import checks
from ..errors import InvalidRequest
from ..kernels.layout import divide_up
from .geometry import MAX_TOKENS
from .option_arrays import as_option, item_bytes
from .tensors import GpuTensor, Tensor


class Masking(NamedTuple):
    """Holds one sequence's masking options. In a slice of a long call, `earlier` counts the preceding queries."""

    mask: Tensor | None = None  # [tokens, 1 or q_heads, keys]
    depths: Tensor | None = None  # It covers the whole call, even in a slice.
    blocks: Tensor | None = None  # Its rows start at the block of this slice's first query.
    block_size: int = 1
    earlier: int = 0

    def check(self, tokens: int, q_heads: int, later: int = 0) -> None:
        mask, depths, blocks = self[:3]
        if mask and (len(mask.shape) != 3 or mask.shape[0] != tokens or mask.shape[1] not in (1, q_heads)):
            given = [mask.shape[1]] * (mask.shape[1:2] > (1,)) + list(mask.shape[::2])
            raise InvalidRequest(f"mask must have shape [{tokens}, keys] or [{q_heads}, {tokens}, keys], not {given}")
        if depths and depths.shape != (self.earlier + tokens + later,):
            raise InvalidRequest(f"depths must have shape [{self.earlier + tokens + later}], not {list(depths.shape)}")
        rows = divide_up(self.earlier + tokens, self.block_size) - self.earlier // self.block_size
        if blocks and (len(blocks.shape) != 2 or blocks.shape[0] != rows):
            raise InvalidRequest(
                f"the table of blocks must have shape [{rows}, key blocks] for {tokens} queries in blocks of "
                f"{self.block_size}, not {list(blocks.shape)}"
            )

    def check_length(self, length: int) -> None:
        if self.mask and self.mask.shape[2] > length:
            raise InvalidRequest(f"mask covers the last {self.mask.shape[2]} keys, but there are only {length}")
        if self.blocks and self.blocks.shape[1] != divide_up(length, self.block_size):
            raise InvalidRequest(
                f"the table of blocks must have shape [query blocks, {divide_up(length, self.block_size)}] for "
                f"{length} keys in blocks of {self.block_size}, not {self.blocks.shape[1]} columns"
            )

    def tokens(self, start: int, stop: int) -> "Masking":
        first, size = self.earlier // self.block_size, self.block_size
        rows = (self.earlier + start) // size - first, divide_up(self.earlier + stop, size) - first
        mask, blocks = self.mask and self.mask.tokens(start, stop), self.blocks and self.blocks.tokens(*rows)
        return Masking(mask, self.depths, blocks, size, self.earlier + start)

    @property
    def bytes(self) -> int:
        """Returns the size of the arrays once they are converted to bool, int32 or float32 for a step."""
        return sum(math.prod(tensor.shape) * item_bytes(tensor) for tensor in self[:3] if tensor)


def parse_masking(mask: Any, depths: Any, blocks: Any) -> Masking:
    masking = Masking(None if mask is None else _parse_mask(mask), None if depths is None else _parse_depths(depths))
    if blocks is None:
        return masking
    if not isinstance(blocks, list | tuple) or len(blocks) != 2:
        raise InvalidRequest("blocks must be a pair: (block_size, boolean table [query blocks, key blocks])")
    size = checks.integer("the size of blocks", blocks[0], 1, MAX_TOKENS)
    return masking._replace(blocks=as_option("the table of blocks", blocks[1], "bool"), block_size=size)


def _parse_mask(mask: Any) -> Tensor:
    given = as_option("mask", mask, "bool or float")
    if len(given.shape) not in (2, 3):
        raise InvalidRequest(f"mask must have shape [tokens, keys] or [q_heads, tokens, keys], not {list(given.shape)}")
    array = given.source if isinstance(given, GpuTensor) else given.array
    return as_option("mask", array[:, None] if len(given.shape) == 2 else array.swapaxes(0, 1), "bool or float", False)


def _parse_depths(depths: Any) -> Tensor:
    tensor = as_option("depths", depths, "integer")
    if not tensor.on_gpu and (values := tensor.to_host()).size and not 0 <= values.min() <= values.max() < values.size:
        raise InvalidRequest(f"depths must lie from 0 to {values.size - 1}, not from {values.min()} to {values.max()}")
    return tensor
