"""Inputs, checks and child processes that the tests share."""

import contextlib
import hashlib
import os
import re
import signal
import subprocess
import sys
import time
from math import log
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
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXACT_DTYPES = ("float32", "float16", "bfloat16")
LOSSY_DTYPES = ("int8", "float8_e4m3")
DTYPES = EXACT_DTYPES + LOSSY_DTYPES
OPTIONS = ("window", "softcap", "alibi", "sinks", "mask", "depths", "blocks", "causal")
HAS_GPU = why_no_gpu() is None
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CHILD_SECONDS = 240


def input_dtype(cache_dtype):
    """A dtype whose numbers the kernels take without rounding."""
    return NUMPY_DTYPES["float16" if cache_dtype in LOSSY_DTYPES else cache_dtype]


def normal(rng, shape, cache_dtype="float32"):
    return rng.standard_normal(shape, np.float32).astype(input_dtype(cache_dtype))


def sizes_of(seq, layer):
    return [size[layer] if isinstance(size, tuple) else size for size in (seq.kv_heads, seq.head_dim, seq.value_dim)]


def tokens_for(rng, seq, count, layer=0):
    kv_heads, *dims = sizes_of(seq, layer)
    k, v = (normal(rng, (count, kv_heads, dim), seq.dtype) for dim in dims)
    return k, None if seq.values_in_keys else v


def step_for(rng, seq, q_heads, count=1, layer=0):
    return normal(rng, (count, q_heads, sizes_of(seq, layer)[1]), seq.dtype), *tokens_for(rng, seq, count, layer)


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
    assert reference.relative_error(result, expected) < reference.ERROR_BOUNDS[dtype], worst_row(result, expected)


def worst_row(result, expected):
    errors = reference.row_errors(result, expected)
    index = tuple(map(int, np.unravel_index(np.argmax(errors), errors.shape)))
    return f"the worst row is {index}, wrong by {errors[index]:.1e}: {result[index]} should be {expected[index]}"


def assert_exact(seq, q, result, layer=0, **options):
    """Compares an output, or an (output, lse) pair, with float64 attention over what the sequence has stored."""
    expected, expected_lse = reference.attention(to_numpy(q), *seq.read(layer), **options)
    out, lse = result if isinstance(result, tuple) else (result, None)
    assert_close(out, expected, seq.dtype)
    if lse is not None:
        np.testing.assert_allclose(to_numpy(lse), expected_lse, rtol=1e-5, atol=1e-4)


def random_options(rng, chosen, tokens, heads, length):
    """Random values for the options named. Naming `causal` turns it off."""
    size, keys = int(rng.choice([1, 7, 64, 200])), int(rng.integers(0, length + 1))
    mask = rng.standard_normal((heads, tokens, keys) if rng.random() < 0.5 else (tokens, keys))
    options = {
        "causal": False,
        "window": int(rng.integers(1, length + 10)),
        "softcap": rng.choice([0.5, 50, 1e6]),
        "alibi": rng.uniform(-0.01, 0.3, heads).astype(np.float32),
        "sinks": rng.uniform(-3, 6, heads).astype(np.float32),
        "mask": mask > -1 if rng.random() < 0.5 else np.where(mask > -1, mask, -np.inf).astype(np.float32),
        "depths": rng.integers(0, tokens, tokens),
        "blocks": (size, rng.random((-(-tokens // size), -(-length // size))) < 0.6),
    }
    return {name: options[name] for name in chosen}


FORMS = [("float32", None, 1), ("float32", None, 333), ("float16", 128, 333), ("bfloat16", 128, 333)]


class Form:
    """A way to blow up a tiny case: its cache dtype, the dims it is padded to, and how often each token is repeated."""

    def __init__(self, store, dtype, dims, repeats):
        self.store, self.dtype, self.dims, self.repeats = store, dtype, dims, repeats
        # Worked-out answers assume that storing changes nothing; the float64 reference knows what was stored.
        self.tolerance = 1e-5 if dtype == "float32" else 2e-2

    def padded(self, array):
        spare = max((self.dims or 0) - array.shape[2], 0)
        return np.pad(array, [(0, 0), (0, 0), (0, spare)]).astype(input_dtype(self.dtype))

    def stored(self, k, v):
        k, v = (self.padded(array).repeat(self.repeats, axis=0) for array in (k, v))
        seq = self.store.create(kv_heads=k.shape[1], head_dim=k.shape[2], dtype=self.dtype)
        seq.append(k, v)
        return seq

    def flat(self, tokens):
        return self.stored(column([0] * tokens), column(range(tokens)))

    def attend(self, seq, q, **options):
        """Returns the output, and the lse as it would be without the repeats."""
        out, lse = seq.attend(self.padded(q), scale=1, return_lse=True, **options)
        assert_exact(seq, self.padded(q), (out, lse), scale=1, **options)
        return out.astype(np.float64), lse - log(self.repeats)

    def near(self, expected):
        return pytest.approx(expected, rel=self.tolerance)


@pytest.fixture(params=FORMS, ids=lambda form: "-".join(map(str, form)))
def forms(request, store):
    return Form(store, *request.param)


def filled(store, rng, tokens, **keywords):
    """A new sequence with so many random tokens in each layer."""
    seq = store.create(**{"kv_heads": 2, "head_dim": 24, "dtype": "float32"} | keywords)
    grow(seq, rng, tokens)
    return seq


def grow(seq, rng, tokens):
    for layer in range(seq.layers):
        seq.append(*tokens_for(rng, seq, tokens, layer), layer)


def contents(seq):
    """All that a sequence still holds, in a form that compares bit for bit."""
    layers = []
    for layer in range(seq.layers):
        length, retained = seq.length(layer), seq.retain and seq.retain[layer]
        start = max(length - retained, 0) if retained else 0
        layers.append((length, *(hashlib.sha256(array.tobytes()).hexdigest() for array in seq.read(layer, start))))
    return repr(seq).partition("kv_heads")[2], seq.metadata, layers


def used_bytes(store):
    return [rank["used_bytes"] for rank in store.stats()["ranks"]]


def eventually(condition, seconds=30, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)


def barrier(comm):
    """MPI's own would spin, on the cores that the ranks it waits for need."""
    request = comm.Ibarrier()
    while not request.Test():
        time.sleep(0.002)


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
def service(directory, ranks, *flags, program=("-m", "treedecode.serve"), preloaded=(), **variables):
    """Starts a service as a user would, and yields its `mpirun` and its endpoint file."""
    endpoint = directory / "treedecode-endpoint.json"
    before = endpoint.read_bytes() if endpoint.exists() else None

    def ready():
        assert child.poll() is None, child.stdout.read()
        with contextlib.suppress(FileNotFoundError):
            return endpoint.read_bytes() != before

    given = {str(flag).partition("=")[0] for flag in flags}
    defaults = [flag for flag in ("--device=cpu", "--cache-size=256MiB") if flag.partition("=")[0] not in given]
    command = launcher.mpirun(ranks, *preloaded, *program, *defaults, *flags)
    with started(command, directory, **variables) as child:
        eventually(ready, CHILD_SECONDS)
        yield child, endpoint


def examples(page, language):
    """Returns a page's blocks of code in this language."""
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def refused(error_class=treedecode.InvalidRequest, *, naming):
    return pytest.raises(error_class, match=naming)
