"""A result has the library, device and dtype of `q`."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_close, refused, step_for

from treedecode import reference


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ">f4", np.longdouble])
def test_numpy_dtypes(store, rng, dtype):
    seq = store.create(kv_heads=2, head_dim=64, dtype=np.float32)
    q, k, v = (array.astype(dtype) for array in step_for(rng, seq, 4, 70))
    out, lse = seq.decode(q, k, v, return_lse=True)
    assert (out.dtype, lse.dtype) == (q.dtype, np.float32)
    assert_close(out, reference.attention(q, k, v)[0], q.dtype.name if q.itemsize == 2 else "float32")


def test_results_are_the_callers_own(store, rng):
    seq = store.create(kv_heads=2, head_dim=64, dtype="float32")
    first = seq.decode(*step_for(rng, seq, 4))
    kept = first.copy()
    second = seq.decode(*step_for(rng, seq, 4))
    second += 1
    assert np.array_equal(first, kept)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_on_the_host(store, rng, dtype):
    torch = pytest.importorskip("torch")
    seq = store.create(kv_heads=2, head_dim=64, dtype=getattr(torch, dtype))
    arrays = step_for(rng, seq, 4, 70)
    q, k, v = (torch.from_numpy(array.astype(np.float32)).to(getattr(torch, dtype)) for array in arrays)
    out = seq.decode(q.requires_grad_(), k, v.transpose(0, 1).contiguous().transpose(0, 1))
    assert (type(out), out.dtype) == (torch.Tensor, q.dtype)
    assert_close(out, reference.attention(*arrays)[0], dtype)
    with refused(naming="floating-point"):
        seq.attend(q.int())
