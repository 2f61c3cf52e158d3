"""Chooses the compile-time shape of attend.cu, and its grid."""

from typing import NamedTuple

from ..abi import DTYPE_CODES, STEP_SEQUENCES
from ..layout import Layout, divide_up

BATCH_CAPACITIES = (1, 16, STEP_SEQUENCES)  # a launch copies all of its parameters, used or not
STATIC_SHARED_BYTES = 16 << 10  # the schedule and the queries, at most
MOST_UNIT_FLOATS = 16 * 132  # of the widest variant's states
TUNING: dict[str, int] = {}


class Variant(NamedTuple):
    tensor_cores: bool
    rows: int
    warps: int
    max_batch: int

    def defines(self, layout: Layout) -> dict[str, int]:
        shape = {"TENSOR_CORES": int(self.tensor_cores), "ROWS": self.rows, "WARPS": self.warps}
        tuning = {
            "EARLY_KIB": 32,
            "PREFETCH": int(self.tensor_cores),
            "MIN_BLOCKS": 1,
            "STAMPS": 0,
            "COST_KIB": 128,
            "SHARERS": 1,
            "SPLITS_AT_ONCE": 16,
        } | TUNING
        return layout_defines(layout) | tuning | shape | {"MAX_BATCH": self.max_batch}

    def for_batches(self) -> "Variant":
        return self._replace(max_batch=max(self.max_batch, BATCH_CAPACITIES[1]))

    def shared_bytes(self, layout: Layout) -> int:
        return 4 * self.warps * self.rows * layout.state_width


def layout_defines(layout: Layout) -> dict[str, int]:
    return {"DTYPE": DTYPE_CODES[layout.dtype], "KEY_DIM": layout.stored_dims[0], "VALUE_DIM": layout.stored_dims[1]}


def choose_variant(layout: Layout, arch: int, shared_limit: int, head_rows: int, batch: int, portable: bool) -> Variant:
    """`head_rows` is the most query rows that any sequence has per KV head."""
    max_batch = next(capacity for capacity in BATCH_CAPACITIES if capacity >= batch)
    if portable or arch < 80 or layout.dtype == "float32" or min(layout.stored_dims) < 32:
        return Variant(False, 1 if head_rows == 1 else 4, TUNING.get("WARPS", 16), max_batch)
    key_dim, value_dim = layout.stored_dims
    rows = 4 if head_rows <= 4 else 8 if head_rows <= 8 or value_dim > 128 else 16
    # As many warps as leave each thread registers for a whole tile in flight and for its share of the numerator.
    value_dim = divide_up(value_dim * layout.item_bytes, 128) * 128 // layout.item_bytes
    registers = (key_dim + value_dim) * layout.item_bytes // 8 + divide_up(rows, 8) * value_dim // 4
    variant = Variant(True, rows, TUNING.get("WARPS", 8), max_batch)
    return variant if variant.shared_bytes(layout) <= shared_limit - STATIC_SHARED_BYTES else variant._replace(warps=8)


def single_splits(multiprocessors: int, units: int) -> int | None:
    """Thread blocks per unit for one sequence, or None if whole splits would leave too many SMs idle."""
    multiprocessors *= TUNING.get("MIN_BLOCKS", 1)
    splits = max(multiprocessors // units, 1)
    return splits if -(units * splits) % multiprocessors <= units * splits // 8 else None
