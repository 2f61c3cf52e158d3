"""The constants and structures of abi.h, as `struct` formats. A test compiles the header and compares."""

import ml_dtypes
import numpy as np

PAGE_TOKENS = 64
TILE_TOKENS = 16
PAGE_TILES = PAGE_TOKENS // TILE_TOKENS
BLOCK_BYTES = 65536
STATE_TRAILER = 4
STRIPES = 128
MAX_PEERS = 16
MAX_DIM = 256
MAX_LATENT_DIMS = 576, 512  # of a key that holds its value, and of that value

COMBINE_OK, COMBINE_TIMED_OUT, COMBINE_MISMATCH, COMBINE_PEER_LEFT = range(4)

DTYPE_CODES = {"float32": 0, "float16": 1, "bfloat16": 2, "float64": 3, "int8": 4, "float8_e4m3": 5}
DTYPE_CODES |= {"bool": 6, "int32": 7, "int64": 8}  # for options only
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
SHARD = "QQ6i"
WORK = SHARD + "Q" + 3 * ARRAY + "4i"
OUTPUT = "QQ2i"
SIGHT = 2 * ARRAY + VECTOR + "4i"
STEP = "Q4ifiIiif" + 2 * VECTOR
WEIGHTS = "QQ2i"
TARGETS = OUTPUT + "QQQif"
FOLD = f"QQ8iI4x{STRIPES}s{STRIPES}s"
PEERS = f"{MAX_PEERS}QQQQqq2i"

NO_ARRAY = (0, 0, 0, 0, 0)
NO_VECTOR = (0, 0, 0)
NO_OUTPUT = (0, 0, 0, 0)

# What one step may hold. Longer calls are cut into slices, which is what bounds every workspace.
STEP_SEQUENCES = 128
STEP_SIGHTS = 64  # sequences with a mask, depths or blocks, which take more of a launch's parameters
STEP_STATE_BYTES = 4 << 20
STEP_WEIGHTS = 1 << 20
DECODE_SIGHT_BYTES, ATTEND_SIGHT_BYTES = 3 << 20, 11 << 20  # what the other arrays leave of a frame
CHUNK_BYTES = 8 << 20  # of keys and values, in one slice of an append or a read
STAGING_BYTES = 21 << 20  # enough for any slice's arrays and results
