"""The CPU's product kernel, at sizes and values that the models' tests do not reach."""

import numpy as np
import pytest

from treedecode.kernels.abi import DTYPE_CODES, NUMPY_DTYPES
from treedecode.kernels.cpu.attend import supported_instruction_sets
from treedecode.kernels.cpu.product import RecordedKernels
from treedecode.kernels.product import PLAIN, Operands, ProductShape


def product(weights, x, result_dtype, instruction_set="portable", threads=1):
    """The result has a column more, which must stay as it is."""
    y, calls = np.full((len(x), len(weights) + 1), 7, result_dtype), []
    matrix = (weights.ctypes.data,), (0,), (len(weights),)
    operands = Operands(*matrix, x.ctypes.data, x.shape[1], y.ctypes.data, y.shape[1], DTYPE_CODES[y.dtype.name])
    shape = ProductShape(PLAIN, DTYPE_CODES[x.dtype.name], x.shape[1], len(x))
    RecordedKernels(instruction_set, threads).product(calls, shape, operands)
    calls[0]()
    assert (y[:, -1] == 7).all()
    return y[:, :-1]


@pytest.mark.parametrize("instruction_set", supported_instruction_sets())
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("rows", "columns", "tokens"), [(0, 8, 1), (5, 0, 2), (1, 1, 1), (7, 19, 7), (203, 1029, 9)])
def test_any_size(rng, instruction_set, dtype, rows, columns, tokens):
    weights, x = (rng.standard_normal((count, columns)).astype(NUMPY_DTYPES[dtype]) for count in (rows + 1, tokens))
    weights[-1] = np.nan  # This row follows the matrix.
    expected = x.astype(np.float64) @ weights[:-1].astype(np.float64).T
    np.testing.assert_allclose(product(weights[:-1], x, np.float32, instruction_set, threads=3), expected, atol=2e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_results_are_rounded_to_the_nearest_even(dtype):
    with np.errstate(all="ignore"):
        every = np.arange(1 << 16, dtype=np.uint16).view(NUMPY_DTYPES[dtype]).astype(np.float32)
        halfway = np.append(every[:-1] / 2 + every[1:] / 2, np.float32([65520, 1e30]))
        values = np.concatenate([every, halfway, *(np.nextafter(halfway, np.float32(to)) for to in (-np.inf, np.inf))])
        expected = values.astype(NUMPY_DTYPES[dtype]).astype(np.float32)
    found = product(values[:, None], np.ones((1, 1), np.float32), NUMPY_DTYPES[dtype])
    np.testing.assert_array_equal(found[0].astype(np.float32), expected)
