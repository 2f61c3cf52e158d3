"""The constants and structures of abi.h, as `struct` formats. A test compiles the header and compares."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

PAGE_TOKENS = 64
TILE_TOKENS = 16
PAGE_TILES = PAGE_TOKENS // TILE_TOKENS
BLOCK_BYTES = 65536
STATE_MAX, STATE_DENOMINATOR, STATE_SIGNATURE, STATE_TRAILER = 0, 1, 2, 4
ADVANCING = 1
STRIPES = 128
SHARED_LEVELS = 4
MAX_PEERS = 16
MAX_DIM = 512
WIDE_DIM = 256  # The GPU kernels treat heads of more dims as wide.
MAX_LATENT_DIMS = 576, 512  # These limit the key and the value dims with `values_in_keys`.

COMBINE_OK, COMBINE_TIMED_OUT, COMBINE_MISMATCH, COMBINE_PEER_LEFT, COMBINE_NODE_TIMED_OUT = range(5)

DTYPE_CODES = {"float32": 0, "float16": 1, "bfloat16": 2, "float64": 3, "int8": 4, "float8_e4m3": 5}
DTYPE_CODES |= {"bool": 6, "int32": 7, "int64": 8}  # Only the arrays of options have these dtypes.
NUMPY_DTYPES: dict[str, np.dtype] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float64": np.dtype(np.float64),
    "int8": np.dtype(np.int8),
    "float8_e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
}

ARRAY = "Q4q"
VECTOR = "Q2i"
SHARD = "QQ5iI"
TABLE_ENTRY = SHARD + "2iIi"
WORK = SHARD + "QiI" + 3 * ARRAY + "4i"
OUTPUT = "QQ2i"
MASKING = 2 * ARRAY + VECTOR + "4i"
STEP = "Q4ifiIiif" + 2 * VECTOR
WEIGHTS = "QQ2i"
TARGETS = OUTPUT + "QQQQif"
FOLD = f"QQ5iI{STRIPES}s{STRIPES}s"
ADDENDS = "Q4i"
PEERS = f"{MAX_PEERS}QQQQqq2i{MAX_PEERS}i"

NO_ARRAY = (0, 0, 0, 0, 0)
NO_VECTOR = (0, 0, 0)
NO_OUTPUT = (0, 0, 0, 0)

# These limit one step. Longer calls are cut into slices, so the workspaces can have a fixed size.
STEP_SEQUENCES = 128
STEP_MASKINGS = 64  # Fewer sequences fit with a mask, depths or blocks, which take more kernel parameters.
STEP_STATE_BYTES = 4 << 20
STEP_WEIGHTS = 1 << 20
DECODE_MASKING_BYTES, ATTEND_MASKING_BYTES = 3 << 20, 11 << 20  # The other arrays take the rest of a frame.
CHUNK_BYTES = 8 << 20  # One slice of an append or a read has at most this many bytes of keys and values.
STAGING_BYTES = 21 << 20  # This is enough for any slice's arrays and results.


class Addends(NamedTuple):
    address: int
    dtype: int
    rows: int
    first_column: int
    columns: int


def blame(status: int, rank: int) -> int:
    return status | rank + 1 << 8


def sum_width(columns: int) -> int:
    """Returns the floats in the state that carries one row of a sum."""
    return columns + -columns % 4 + STATE_TRAILER


def sum_rows(columns: int) -> int:
    """Returns how many rows one sum can carry."""
    return STEP_STATE_BYTES // (4 * sum_width(columns))
