"""GPU arrays stay on the GPU, and on their caller's stream."""

import numpy as np
import pytest
from support import DTYPES, assert_close, assert_exact, normal, refused, step_for, to_numpy, tokens_for

import treedecode
from treedecode import reference

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_any_dtype_and_strides(seq, library, rng, dtype):
    q, k, v = step_for(rng, seq, 8, 3000)
    on_gpu = [library.array(np.ascontiguousarray(x.astype(dtype).swapaxes(0, 2))).swapaxes(0, 2) for x in (q, k, v)]
    seq.append(on_gpu[1][:-2], on_gpu[2][:-2])
    out, lse = seq.decode(*(x[-2:] for x in on_gpu), return_lse=True)
    assert (type(out), out.dtype, out.device) == (type(on_gpu[0]), on_gpu[0].dtype, on_gpu[0].device)
    assert np.array_equal(seq.read(), (k, v))
    assert_exact(seq, q[-2:], (out, lse))


def test_a_call_that_takes_several_slices(seq, library, rng):
    q, k, v = step_for(rng, seq, 32, 600)
    assert_exact(seq, q, seq.decode(*map(library.array, (q, k, v)), return_lse=True))


@pytest.mark.parametrize("dtype", DTYPES)
def test_both_devices_store_the_same_bits(engine, library, rng, dtype):
    k, v = normal(rng, (2, 200, 2, 72))
    with treedecode.Engine(device="cpu") as cpu:
        seqs = [store.create(kv_heads=2, head_dim=72, dtype=dtype) for store in (engine, cpu)]
        seqs[0].append(library.array(k), library.array(v))
        seqs[1].append(k, v)
        assert np.array_equal(seqs[0].read(), seqs[1].read())
    seqs[0].free()


def test_steps_wait_for_a_slow_kernel_ahead_of_them(seq, library, rng):
    arrays = step_for(rng, seq, 8, 100)
    sources, steps = [library.array(x) for x in arrays], []
    inputs = [x[:1] * 0 for x in sources]
    for i in range(100):
        library.stall(0.5)
        for target, source in zip(inputs, sources, strict=True):
            target[...] = source[i : i + 1]
        steps.append(seq.decode(*inputs))
    for step, expected in zip(steps, reference.attention(*arrays)[0], strict=True):
        assert_close(step[0], expected, "float16")


def test_a_change_of_stream_keeps_the_order(seq, library, rng):
    q, k, v = map(library.array, step_for(rng, seq, 8, 200))
    seq.attend(q[:1])
    to_numpy(v)
    library.stall(50)
    seq.append(k, v)
    with library.new_stream():
        assert_exact(seq, q[:1], seq.attend(q[:1]))


def test_the_host_does_not_wait(seq, library, rng, one_node):
    step = [library.array(x) for x in step_for(rng, seq, 8)]
    seq.decode(*step)
    library.stall(1000)
    for _ in range(130):  # into new pages
        seq.decode(*step)
    assert not library.is_idle()


def test_a_gpu_array_for_a_cpu_engine(library, rng):
    with treedecode.Engine(device="cpu") as cpu:
        seq = cpu.create(kv_heads=1, head_dim=8, dtype="float32")
        q, k, v = map(library.array, step_for(rng, seq, 2, 5))
        out = seq.decode(q, k, v)
        assert out.device == q.device
        assert_exact(seq, q, out)


def test_libraries_cannot_be_mixed(seq, rng):
    cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    k, v = tokens_for(rng, seq, 1)
    with refused(naming="mix CuPy and torch"):
        seq.append(cupy.asarray(k), torch.from_numpy(v).cuda())
