"""NVRTC compiles a covering sample of every kernel's variants for every supported GPU. This needs CuPy, but no GPU."""

import pytest
from support import DTYPES

from treedecode.kernels.layout import Layout

nvrtc = pytest.importorskip("cupy").cuda.nvrtc

from treedecode.kernels.cuda.compiler import SOURCES, compile_source  # noqa: E402
from treedecode.kernels.cuda.variants import choose_variant, layout_defines  # noqa: E402

SHARED_KIB = {70: 96, 80: 163, 89: 99, 90: 227}
# Key dim, value dim, query rows per KV head, sequences.
SHAPES = [(128, 128, 4, 1), (64, 64, 8, 16), (256, 256, 16, 128), (1, 1, 1, 1), (192, 128, 16, 1), (72, 40, 7, 3)]


@pytest.fixture(params=SHARED_KIB)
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
    for key_dim, value_dim, rows, batch in SHAPES[(DTYPES.index(dtype) + list(SHARED_KIB).index(arch)) % 2 :: 2]:
        layout = Layout(dtype, 8, key_dim, value_dim)
        variant = choose_variant(layout, arch, SHARED_KIB[arch] << 10, rows, batch, portable=False)
        assert_compiles("attend.cu", arch, variant.defines(layout))
    assert_compiles("store.cu", arch, layout_defines(layout))


def test_combine(arch):
    assert_compiles("combine.cu", arch, {})
