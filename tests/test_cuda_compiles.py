"""NVRTC compiles a covering sample of every kernel's variants for every supported GPU. This needs CuPy, but no GPU."""

import itertools
import sys

import pytest
from support import DTYPES, run

from treedecode.kernels.cuda.prefill_variants import choose_prefill, choose_weights, has_prefill
from treedecode.kernels.cuda.product_variants import choose_product
from treedecode.kernels.cuda.variants import (
    MOST_UNIT_FLOATS,
    STATIC_SHARED_BYTES,
    Gpu,
    Hooks,
    choose_variant,
    defines,
    uses_tensor_cores,
)
from treedecode.kernels.layout import Layout
from treedecode.kernels.product import GATED, QKV, RESIDUAL, ProductShape

nvrtc = pytest.importorskip("cupy").cuda.nvrtc

from treedecode.kernels.cuda.compiler import SOURCES, compile_source  # noqa: E402

GPUS = {
    gpu.arch: gpu
    for gpu in (Gpu(70, 80, 96 << 10), Gpu(80, 108, 163 << 10), Gpu(89, 142, 99 << 10), Gpu(90, 132, 227 << 10))
}
# Key dim, value dim, query rows per KV head, sequences.
SHAPES = [
    (128, 128, 4, 1),
    (64, 64, 8, 16),
    (256, 256, 16, 64),
    (1, 1, 1, 1),
    (192, 128, 16, 128),
    (72, 40, 7, 3),
    (576, 512, 16, 1),
    (512, 512, 8, 2),
]
HOOKS = [Hooks(), Hooks(*[True] * 7), Hooks(window=True, sinks=True), Hooks(), Hooks(softcap=True, blocks=True)]


@pytest.fixture(params=GPUS)
def arch(request, tmp_path, monkeypatch):
    if request.param not in nvrtc.getSupportedArchs():
        pytest.skip(f"this NVRTC has no sm_{request.param}")
    monkeypatch.setenv("TREEDECODE_KERNEL_CACHE", str(tmp_path))
    return request.param


def assert_compiles(name, arch, defines):
    assert compile_source(SOURCES / name, arch, defines).startswith(b"\x7fELF")


def layout_of(dtype, key_dim, value_dim):
    return Layout(dtype, 8, key_dim, value_dim, values_in_keys=key_dim > 256 and value_dim != key_dim)


@pytest.mark.parametrize("dtype", DTYPES)
def test_kernels_of_a_layout(arch, dtype):
    # Shapes and hooks take turns, so that each meets several dtypes and GPUs.
    gpu, by_dtype, by_gpu = GPUS[arch], DTYPES.index(dtype), list(GPUS).index(arch)
    key_dim, value_dim, rows, batch = SHAPES[(by_dtype + len(DTYPES) * by_gpu) % len(SHAPES)]
    layout, hooks = layout_of(dtype, key_dim, value_dim), HOOKS[(by_dtype + by_gpu) % len(HOOKS)]
    variant, _ = choose_variant(layout, gpu, (rows,) * batch, False, hooks, after_runs=batch > 1)
    for name in ["attend.cu"] + ["plan_runs.cu"] * (batch > 1):
        assert_compiles(name, arch, defines(layout, hooks, **variant._asdict()))
    if variant.tensor_cores and max(key_dim, value_dim) <= 256:
        for kernel, runs in ((choose_prefill(layout, gpu, hooks), batch > 1), (choose_weights(layout), False)):
            assert_compiles(kernel.source, arch, defines(layout, hooks, runs=runs, **kernel.shape))
    assert_compiles("store.cu", arch, defines(layout))
    assert_compiles("weights.cu", arch, defines(layout, hooks, tensor_cores=variant.tensor_cores))


@pytest.mark.parametrize(("dtype", "dims", "hooks"), [("bfloat16", (576, 512), HOOKS[0]), ("int8", (96, 64), HOOKS[2])])
def test_wgmma(dtype, dims, hooks, tmp_path, monkeypatch):
    monkeypatch.setenv("TREEDECODE_KERNEL_CACHE", str(tmp_path))
    layout = layout_of(dtype, *dims)
    shape = choose_prefill(layout, GPUS[90], hooks).shape
    assert_compiles("prefill_wgmma.cu", 90, defines(layout, hooks, runs=False, **shape))


def test_combine(arch):
    assert_compiles("combine.cu", arch, {})
    assert_compiles("fold.cu", arch, {})
    assert_compiles("merge_splits.cu", arch, {})
    assert_compiles("addends.cu", arch, {})


def test_fingerprint(arch):
    for element_bytes in (1, 2, 4):
        assert_compiles("fingerprint.cu", arch, {"ELEMENT_BYTES": element_bytes})


def test_stripes(arch):
    layout, hooks = layout_of("float16", 128, 128), HOOKS[2]
    variant, _ = choose_variant(layout, GPUS[arch], (4,), False, hooks, stripes=43)
    assert_compiles("attend.cu", arch, defines(layout, hooks, **variant._asdict()))


def test_cupy_imports_under_a_home_that_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.delenv("CUPY_CACHE_DIR", raising=False)
    program = "from treedecode.engine.resources import why_no_gpu; why_no_gpu(); import cupy"
    run([sys.executable, "-c", program], HOME="/dev/null/home", TMPDIR=str(tmp_path))
    assert not any(tmp_path.iterdir())


def test_every_variant_fits_its_gpu():
    dims = range(16, 257, 16)
    shapes = [
        *itertools.product(dims, dims),
        (576, 512),
        (576, 16),
        (272, 272),
        (384, 256),
        (512, 512),
        (64, 512),
        (512, 32),
    ]
    for dtype, shape, gpu in itertools.product(DTYPES, shapes, GPUS.values()):
        layout = layout_of(dtype, *shape)
        for rows, (batch, stripes) in itertools.product((1, 4, 8, 16), [(1, 0), (128, 0), (1, 128)]):
            variant, _ = choose_variant(layout, gpu, (rows,) * batch, False, stripes=stripes)
            assert variant.shared_bytes(layout, gpu) + STATIC_SHARED_BYTES <= gpu.shared_bytes, (vars(layout), variant)
            assert variant.rows * layout.state_width <= MOST_UNIT_FLOATS
            assert variant.max_batch <= 32 * variant.warps
        if uses_tensor_cores(layout, gpu, portable=False) and max(shape) <= 256:
            assert choose_weights(layout).shared_bytes <= gpu.shared_bytes
        if uses_tensor_cores(layout, gpu, portable=False) and has_prefill(layout, gpu):
            prefill = choose_prefill(layout, gpu)
            assert prefill.shared_bytes + 1024 <= gpu.shared_bytes
            assert prefill.shape.get("stages", 2) >= 2, (vars(layout), prefill)


def test_the_fused_step(arch):
    shapes = [
        ProductShape(QKV, 2, 4096, 1, norm=True, head_dim=128),
        ProductShape(GATED, 1, 2048, 2, norm=True, top_k=8),
        ProductShape(RESIDUAL, 0, 0, 4),
        ProductShape(GATED, 2, 72, 13 if arch >= 80 else 3, norm=True),
    ]
    for shape in shapes:
        name, constants = choose_product(shape, 4096, GPUS[arch])
        assert_compiles(f"{name}.cu", arch, constants)
    for name in ("embed.cu", "head_norm.cu", "delta_rule.cu", "gate.cu", "greedy.cu"):
        assert_compiles(name, arch, {"DTYPE": 2, "HEAD_DIM": 128})
    assert_compiles("route.cu", arch, {"DTYPE": 0, "HEAD_DIM": 2, "EXPERTS": 128, "TOP_K": 8})
    for name in ("host_merge.cu", "addends.cu"):
        assert_compiles(name, arch, {})
