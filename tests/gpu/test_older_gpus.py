"""Runs the code that is compiled for older GPUs on the one at hand, by way of PTX."""

import pytest
from support import DTYPES, assert_exact, step_for, tokens_for

import treedecode

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[75, 80], ids=["as Volta and Turing", "as Ampere"])
def older_engine(request, monkeypatch, tmp_path):
    from treedecode.kernels.cuda import attend, compiler

    gpu, compile_program = attend.current_gpu(), compiler.nvrtc.compileProgram
    if gpu.arch <= request.param:
        pytest.skip("this GPU is no newer")

    def compile_to_ptx(program, options):
        compile_program(program, [option.replace("sm_", "compute_") for option in options])

    monkeypatch.setenv("TREEDECODE_KERNEL_CACHE", str(tmp_path))
    monkeypatch.setattr(attend, "current_gpu", lambda: gpu._replace(arch=request.param))
    monkeypatch.setattr(compiler.nvrtc, "compileProgram", compile_to_ptx)
    monkeypatch.setattr(compiler.nvrtc, "getCUBIN", compiler.nvrtc.getPTX)
    with treedecode.Engine(device="cuda", cache_size="64MiB") as engine:
        yield engine


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_step_a_prefill_and_a_batch(older_engine, rng, dtype):
    seq = older_engine.create(kv_heads=2, head_dim=128, dtype=dtype)
    seq.append(*tokens_for(rng, seq, 3000))
    q, k, v = step_for(rng, seq, 8)
    assert_exact(seq, q, seq.decode(q, k, v))
    many = step_for(rng, seq, 8, 40)[0]
    assert_exact(seq, many, seq.attend(many))
    seqs = [seq, seq.fork(70)]
    for member, out in zip(seqs, older_engine.decode(seqs, [q, q], [k, k], [v, v]), strict=True):
        assert_exact(member, q, out)
