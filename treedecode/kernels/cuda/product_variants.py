"""Chooses the kernel of a product, and its compile-time shape. The constants were measured on an H100 and an H200."""

from ..abi import DTYPE_CODES
from ..layout import divide_up
from ..product import ProductShape
from .variants import Gpu

FEW_TOKENS = 2  # Up to here product.cu is the faster, since its warps read longer runs of a row.
VECTORS_HELD = 8  # Each of its threads loads so many 16-byte vectors of weights.
WARPS_PER_SM = 10  # About so many warps of product_batch.cu fit an SM if it has four tiles of tokens.


def _uses_tensor_cores(dtype: int, gpu: Gpu) -> bool:
    return dtype == DTYPE_CODES["bfloat16"] and gpu.arch >= 80


def most_tokens(dtype: int, gpu: Gpu) -> int:
    """For a larger batch, cuBLAS is faster."""
    return 32 if _uses_tensor_cores(dtype, gpu) else 4


def choose_product(shape: ProductShape, matrix_rows: int, gpu: Gpu) -> tuple[str, dict[str, int]]:
    """Returns the kernel's name and its constants."""
    tensor_cores = _uses_tensor_cores(shape.dtype, gpu)
    shape = shape._replace(batch=1) if shape.top_k else shape  # Each token has experts of its own.
    if tensor_cores and shape.batch > FEW_TOKENS:
        name, block = "product_batch", _block_for_batch(shape, matrix_rows, gpu)
    else:
        name, block = "product", _block_for_few_tokens(shape)
    values = shape._asdict() | block | {"tensor_cores": tensor_cores}
    return name, {key.upper(): int(value) for key, value in values.items()}


def _power_of_two_within(wanted: int, least: int, most: int) -> int:
    return min(max(1 << wanted.bit_length() >> 1, least), most)


def _block_for_few_tokens(shape: ProductShape) -> dict[str, int]:
    vectors = shape.columns // (8 if shape.dtype else 4)
    loads = max(divide_up(vectors, 512 if vectors > 2048 else 256), 1)
    # With more tokens, more rows share the work of loading their activations.
    rows = _power_of_two_within(VECTORS_HELD * (2 if shape.batch > 2 else 1) // loads, 2, 8)
    return {"rows": rows, "threads": 32 * max(divide_up(vectors, 32 * loads), 1)}


def _block_for_batch(shape: ProductShape, matrix_rows: int, gpu: Gpu) -> dict[str, int]:
    """A norm's gains take registers, which leaves fewer for the loads."""
    if shape.batch <= 8:
        return {"rows": 16, "threads": 256, "loads": 4 if shape.norm else 8}
    if shape.batch <= 16:
        return {"rows": 32, "threads": 256, "loads": 2 if shape.norm else 4}
    warps = _power_of_two_within(WARPS_PER_SM * gpu.multiprocessors * 32 // max(matrix_rows, 1), 2, 8)
    return {"rows": 32, "threads": 32 * warps, "loads": 4}
