"""NVRTC compiles a covering sample of every kernel's variants for every supported GPU. This needs CuPy, but no GPU."""

import itertools

import pytest
from support import DTYPES

from treedecode.kernels.layout import Layout

nvrtc = pytest.importorskip("cupy").cuda.nvrtc

from treedecode.kernels.cuda.compiler import SOURCES, compile_source  # noqa: E402
from treedecode.kernels.cuda.variants import MOST_UNIT_FLOATS, Gpu, choose_variant, layout_defines  # noqa: E402

GPUS = {
    gpu.arch: gpu
    for gpu in (Gpu(70, 80, 96 << 10), Gpu(80, 108, 163 << 10), Gpu(89, 142, 99 << 10), Gpu(90, 132, 227 << 10))
}
STATIC_SHARED_BYTES = 20 << 10  # the schedule and the queries, at most
# Key dim, value dim, query rows per KV head, sequences.
SHAPES = [(128, 128, 4, 1), (64, 64, 8, 16), (256, 256, 16, 128), (1, 1, 1, 1), (192, 128, 16, 1), (72, 40, 7, 3)]


@pytest.fixture(params=GPUS)
def arch(request, tmp_path, monkeypatch):
    if request.param not in nvrtc.getSupportedArchs():
        pytest.skip(f"this NVRTC has no sm_{request.param}")
    monkeypatch.setenv("TREEDECODE_KERNEL_CACHE", str(tmp_path))
    return request.param


def assert_compiles(name, arch, defines):
    assert compile_source(SOURCES / name, arch, defines).startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", DTYPES)
def test_attend_and_store(arch, dtype):
    # Every other shape, beginning at one that varies, so that each meets each dtype and each GPU.
    for key_dim, value_dim, rows, batch in SHAPES[(DTYPES.index(dtype) + list(GPUS).index(arch)) % 2 :: 2]:
        layout = Layout(dtype, 8, key_dim, value_dim)
        variant, _ = choose_variant(layout, GPUS[arch], (rows,) * batch, portable=False)
        assert_compiles("attend.cu", arch, variant.defines(layout))
    assert_compiles("store.cu", arch, layout_defines(layout))


def test_combine(arch):
    assert_compiles("combine.cu", arch, {})


def test_every_variant_fits_its_gpu():
    dims = range(16, 257, 16)
    for dtype, key_dim, value_dim in itertools.product(DTYPES, dims, dims):
        layout = Layout(dtype, 8, key_dim, value_dim)
        for gpu, rows, batch in itertools.product(GPUS.values(), (1, 4, 8, 16), (1, 128)):
            variant, _ = choose_variant(layout, gpu, (rows,) * batch, portable=False)
            assert variant.shared_bytes(layout, gpu) + STATIC_SHARED_BYTES <= gpu.shared_bytes, (vars(layout), variant)
            assert variant.rows * layout.state_width <= MOST_UNIT_FLOATS
