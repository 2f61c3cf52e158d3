"""Chooses the compile-time shape of attend.cu, and its grid. The constants were measured on H100s."""

from typing import NamedTuple

from ..abi import DTYPE_CODES, STEP_SEQUENCES
from ..layout import Layout, divide_up

BATCH_CAPACITIES = (1, 16, STEP_SEQUENCES)  # a launch copies all of its parameters, used or not
MOST_UNIT_FLOATS = 16 * 132  # of the widest variant's states
# Per SM. Less leaves memory idle; with more, some SMs get ahead of the others and the last one ends later.
SINGLE_BYTES_IN_FLIGHT, BATCH_BYTES_IN_FLIGHT = 64 << 10, 48 << 10
Grid = tuple[int, int, int]


class Gpu(NamedTuple):
    arch: int
    multiprocessors: int
    shared_bytes: int


class Variant(NamedTuple):
    tensor_cores: bool
    copy_engine: bool
    rows: int
    warps: int
    max_batch: int
    splits_at_once: int  # partial states that the last merge has in flight

    def defines(self, layout: Layout) -> dict[str, int]:
        return layout_defines(layout) | {name.upper(): int(value) for name, value in self._asdict().items()}

    def shared_bytes(self, layout: Layout, gpu: Gpu) -> int:
        states = 4 * self.warps * self.rows * layout.state_width
        if not self.copy_engine:
            return states
        # At least half of all, or a launch that starts early would put two blocks on some SMs and none on others.
        return max(states + self.warps * layout.tile_bytes, gpu.shared_bytes // 2)


def layout_defines(layout: Layout) -> dict[str, int]:
    return {"DTYPE": DTYPE_CODES[layout.dtype], "KEY_DIM": layout.stored_dims[0], "VALUE_DIM": layout.stored_dims[1]}


def choose_variant(layout: Layout, gpu: Gpu, head_rows: tuple[int, ...], portable: bool) -> tuple[Variant, Grid]:
    """`head_rows` holds each sequence's query rows per KV head."""
    tensor_cores = not portable and gpu.arch >= 80 and layout.dtype != "float32" and min(layout.stored_dims) >= 32
    copy_engine = tensor_cores and gpu.arch >= 90
    rows = _rows(layout, max(head_rows), tensor_cores)
    grid = _single_grid(gpu, divide_up(head_rows[0], rows), layout.kv_heads) if len(head_rows) == 1 else None
    max_batch = 1 if grid else next(capacity for capacity in BATCH_CAPACITIES[1:] if capacity >= len(head_rows))

    large_states = rows * layout.state_width > 1100  # 16 warps' would not fit Ada's shared memory
    warps = 8 if tensor_cores and (large_states or _needs_many_registers(layout, rows)) else 16
    if copy_engine:
        in_flight = SINGLE_BYTES_IN_FLIGHT if grid or rows == 16 else BATCH_BYTES_IN_FLIGHT
        warps = min(max(in_flight // layout.tile_bytes, 6), warps, 14)
    splits_at_once = 33 if grid and grid[0] > 16 and warps <= 8 else 16
    variant = Variant(tensor_cores, copy_engine, rows, warps, max_batch, splits_at_once)
    return variant, grid or (gpu.multiprocessors, 1, 1)


def _rows(layout: Layout, head_rows: int, tensor_cores: bool) -> int:
    if not tensor_cores:
        return 1 if head_rows == 1 else 4
    return 4 if head_rows <= 4 else 8 if head_rows <= 8 or layout.stored_dims[1] > 128 else 16


def _single_grid(gpu: Gpu, row_groups: int, kv_heads: int) -> Grid | None:
    """The grid of schedule_single.cuh, or None if whole splits would leave too many SMs idle."""
    units = row_groups * kv_heads
    splits = max(gpu.multiprocessors // units, 1)
    idle = -(units * splits) % gpu.multiprocessors
    return (splits, row_groups, kv_heads) if idle <= units * splits // 8 else None


def _needs_many_registers(layout: Layout, rows: int) -> bool:
    """A thread holds its share of a whole tile and of the numerator. With more than 8 warps it may have only 128."""
    key_dim, value_dim = layout.stored_dims
    value_dim = divide_up(value_dim * layout.item_bytes, 128) * 128 // layout.item_bytes
    registers = (key_dim + value_dim) * layout.item_bytes // 8 + divide_up(rows, 8) * value_dim // 4
    return registers > 96
