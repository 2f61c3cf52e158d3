"""Chooses the compile-time shape of attend.cu, and its grid. The constants were measured on H100s."""

from typing import NamedTuple

from ..abi import DTYPE_CODES, PAGE_TILES, STEP_MASKINGS, STEP_SEQUENCES, WIDE_DIM
from ..layout import Layout, divide_up

SMALL_BATCH = 16  # Small batches get their own kernel, because a launch copies all parameters, used or not.
MOST_UNIT_FLOATS = 8 * 516  # The states of the widest variant take this many floats.
STATIC_SHARED_BYTES = 20 << 10  # The schedule and the queries take at most this much.
# These are per SM. Less leaves memory idle; with more, some SMs get ahead and the last one ends later.
SINGLE_BYTES_IN_FLIGHT, BATCH_BYTES_IN_FLIGHT = 64 << 10, 48 << 10
MOST_STATES_MERGED = 132  # If a unit's blocks leave more, a second kernel merges them faster than the last block.
Grid = tuple[int, int, int]


class Gpu(NamedTuple):
    arch: int
    multiprocessors: int
    shared_bytes: int


class Hooks(NamedTuple):
    """The attention variants that a kernel is compiled for."""

    window: bool = False
    softcap: bool = False
    alibi: bool = False
    sinks: bool = False
    mask: bool = False
    depths: bool = False
    blocks: bool = False

    @property
    def has_maskings(self) -> bool:
        return self.mask or self.depths or self.blocks


NO_HOOKS = Hooks()


class Variant(NamedTuple):
    tensor_cores: bool
    copy_engine: bool
    rows: int
    warps: int
    max_batch: int
    splits_at_once: int  # The final merge loads this many partial states at once.
    after_runs: bool = False  # A prefill kernel has read a part of the batch.
    leaves_splits: bool = False  # Another kernel merges the states of the thread blocks.
    striped: bool = False
    blocks_per_sm: int = 1  # The compiler limits registers so that this many blocks fit an SM.

    def shared_bytes(self, layout: Layout, gpu: Gpu) -> int:
        states = 4 * self.warps * self.rows * layout.state_width
        if not self.copy_engine:
            return states
        if self.striped:  # Its blocks run in several waves, and more blocks per SM fill the gaps between them.
            return states + self.warps * layout.tile_bytes
        # Take at least half, or an early launch would put two blocks on some SMs and none on others.
        return max(states + self.warps * layout.tile_bytes, gpu.shared_bytes // 2)


def defines(layout: Layout, hooks: Hooks = NO_HOOKS, **shape: int) -> dict[str, int]:
    key_dim, value_dim = layout.stored_dims
    cache = {"dtype": DTYPE_CODES[layout.dtype], "key_dim": key_dim, "value_dim": value_dim}
    values = cache | {"values_in_keys": layout.values_in_keys} | hooks._asdict() | shape
    return {name.upper(): int(value) for name, value in values.items()}


def uses_tensor_cores(layout: Layout, gpu: Gpu, portable: bool) -> bool:
    return not portable and gpu.arch >= 80 and layout.dtype != "float32" and min(layout.stored_dims) >= 32


def choose_variant(
    layout: Layout,
    gpu: Gpu,
    head_rows: tuple[int, ...],
    portable: bool,
    hooks: Hooks = NO_HOOKS,
    stripes: int = 0,
    after_runs: bool = False,
) -> tuple[Variant, Grid]:
    """`head_rows` has each sequence's query rows per KV head. `stripes` counts this rank's, if it is reproducible."""
    tensor_cores = uses_tensor_cores(layout, gpu, portable)
    copy_engine = tensor_cores and gpu.arch >= 90
    rows = _rows_per_unit(layout, max(head_rows), tensor_cores)
    grid = _single_grid(gpu, divide_up(head_rows[0], rows), layout.kv_heads) if len(head_rows) == 1 else None
    if stripes:
        grid = stripes, divide_up(head_rows[0], rows), layout.kv_heads
    large_batch = STEP_MASKINGS if hooks.has_maskings else STEP_SEQUENCES
    max_batch = 1 if grid else SMALL_BATCH if len(head_rows) <= SMALL_BATCH else large_batch

    large_states = rows * layout.state_width > 1100  # The states of 16 warps would not fit Ada's shared memory.
    wide = max(layout.stored_dims) > WIDE_DIM
    warps = 8 if wide or (tensor_cores and (large_states or _needs_many_registers(layout, rows))) else 16
    if copy_engine:
        in_flight = SINGLE_BYTES_IN_FLIGHT if grid or rows == 16 else BATCH_BYTES_IN_FLIGHT
        warps = min(max(in_flight // layout.tile_bytes, 6), warps, 14)
    if wide:
        warp_bytes = 4 * rows * layout.state_width + copy_engine * layout.tile_bytes
        warps = min(warps, (gpu.shared_bytes - STATIC_SHARED_BYTES) // warp_bytes)
    if stripes and grid:
        warps -= warps % PAGE_TILES
        two_fit = copy_engine and warps <= 8 and rows <= 8 and layout.stored_dims[1] <= 128
        variant = Variant(tensor_cores, copy_engine, rows, warps, 1, 1, leaves_splits=True, striped=True)
        return variant._replace(blocks_per_sm=2 if two_fit else 1), grid
    leaves_splits = grid is not None and gpu.arch >= 90 and grid[0] * rows > MOST_STATES_MERGED
    splits_at_once = 33 if grid and grid[0] > 16 and warps <= 8 and not leaves_splits else 16
    variant = Variant(tensor_cores, copy_engine, rows, warps, max_batch, splits_at_once, after_runs, leaves_splits)
    return variant, grid or (gpu.multiprocessors, 1, 1)


def most_unit_rows(layout: Layout) -> int:
    """The tensor-core kernel reads a KV head again for every so many query rows."""
    return 8 if layout.stored_dims[1] > 128 else 16


def _rows_per_unit(layout: Layout, head_rows: int, tensor_cores: bool) -> int:
    if not tensor_cores:
        return 1 if head_rows == 1 else 4
    return 4 if head_rows <= 4 else 8 if head_rows <= 8 else most_unit_rows(layout)


def _single_grid(gpu: Gpu, row_groups: int, kv_heads: int) -> Grid | None:
    """Returns the grid for schedule_single.cuh, or None if whole splits would leave too many SMs idle."""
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
