"""Inputs, checks and child processes that the tests share."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import treedecode
from treedecode import reference
from treedecode.engine.resources import why_no_gpu
from treedecode.kernels.abi import NUMPY_DTYPES
from treedecode.service import launcher

ROOT = Path(__file__).parent.parent
CAPTURES = sorted((ROOT / "tests" / "data").glob("*.npz"))
EXACT_DTYPES = ("float32", "float16", "bfloat16")
LOSSY_DTYPES = ("int8", "float8_e4m3")
DTYPES = EXACT_DTYPES + LOSSY_DTYPES
HAS_GPU = why_no_gpu() is None
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CHILD_SECONDS = 240


def input_dtype(cache_dtype):
    """A dtype whose numbers the kernels take without rounding."""
    return NUMPY_DTYPES["float16" if cache_dtype in LOSSY_DTYPES else cache_dtype]


def normal(rng, shape, cache_dtype="float32"):
    return rng.standard_normal(shape, np.float32).astype(input_dtype(cache_dtype))


def tokens_for(rng, seq, count):
    return tuple(normal(rng, (count, seq.kv_heads, dim), seq.dtype) for dim in (seq.head_dim, seq.value_dim))


def step_for(rng, seq, q_heads, count=1):
    return normal(rng, (count, q_heads, seq.head_dim), seq.dtype), *tokens_for(rng, seq, count)


def column(values):
    """Tokens of one head and one dim."""
    return np.array(values, np.float32).reshape(-1, 1, 1)


def to_numpy(array):
    if isinstance(array, np.ndarray):
        return array
    return array.double().cpu().numpy() if hasattr(array, "cpu") else array.get()


def assert_close(result, expected, dtype):
    result = to_numpy(result)
    assert result.shape == expected.shape
    assert reference.relative_error(result, expected) < reference.ERROR_BOUNDS[dtype]


def assert_exact(seq, q, result, layer=0, **options):
    """Compares an output, or an (output, lse) pair, with float64 attention over what the sequence has stored."""
    expected, expected_lse = reference.attention(to_numpy(q), *seq.read(layer), **options)
    out, lse = result if isinstance(result, tuple) else (result, None)
    assert_close(out, expected, seq.dtype)
    if lse is not None:
        np.testing.assert_allclose(to_numpy(lse), expected_lse, rtol=1e-5, atol=1e-4)


def used_bytes(store):
    return [rank["used_bytes"] for rank in store.stats()["ranks"]]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


@contextlib.contextmanager
def started(command, cwd=None, **variables):
    """A child whose output and errors go to one pipe. If it is still there at the end, its session is killed."""
    environment = launcher.environment() | {"PYTHONHASHSEED": "0", "COLUMNS": "200"} | variables
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    arguments = [str(argument) for argument in command]
    with subprocess.Popen(arguments, cwd=cwd, env=environment, text=True, start_new_session=True, **pipes) as child:
        try:
            yield child
        finally:
            if child.poll() is None:
                child.terminate()  # lets mpirun end its ranks
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(10)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)


def run(command, cwd=None, succeeds=True, seconds=CHILD_SECONDS, **variables):
    """Returns what the command printed."""
    with started(command, cwd, **variables) as child:
        output = child.communicate(timeout=seconds)[0]
    assert (child.returncode == 0) == succeeds, output
    return output


def command_line(*arguments, **keywords):
    return run([sys.executable, "-m", "treedecode", *arguments], **keywords)


@contextlib.contextmanager
def service(directory, ranks, *flags, program=("-m", "treedecode.serve"), **variables):
    """Starts a service as a user would, and yields its `mpirun` and its endpoint file."""
    endpoint = directory / "treedecode-endpoint.json"
    before = endpoint.read_bytes() if endpoint.exists() else None

    def ready():
        assert child.poll() is None, child.stdout.read()
        with contextlib.suppress(FileNotFoundError):
            return endpoint.read_bytes() != before

    command = launcher.mpirun(ranks, *program, "--device=cpu", "--cache-size=256MiB", *flags)
    with started(command, directory, **variables) as child:
        eventually(ready, CHILD_SECONDS)
        yield child, endpoint


def refused(error_class=treedecode.InvalidRequest, *, naming):
    return pytest.raises(error_class, match=naming)
