"""The stores that tests/store runs against: `Engine` and `Client`, on every device and instruction set present."""

import ctypes
import gc
import itertools
import os
import runpy
import sys
import tempfile

import hypothesis
import numpy as np
import pytest
from support import HAS_GPU, ROOT, started

import treedecode
from treedecode.cache import footprint
from treedecode.kernels.cpu.attend import supported_instruction_sets

# Under mpirun every rank must draw the same examples.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
COMMON_FLAGS = {"cache_size": "256MiB", "rank_timeout": 120}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def pytest_configure():
    startup = ROOT / "tests" / "startup"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(startup), os.environ.get("PYTHONPATH")]))
    runpy.run_path(str(startup / "sitecustomize.py"))
    # The references make many large arrays, and malloc would fetch fresh pages from the kernel for each.
    for parameter, size in {M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 256 << 20}.items():
        ctypes.CDLL(None).mallopt(parameter, size)


def pytest_addoption(parser):
    parser.addoption("--ranks-per-node", type=int, help="under mpirun: emulate nodes of this size")
    parser.addoption("--combine", default="auto", help="under mpirun: how GPU ranks merge")
    parser.addoption("--share", default="0/1", help="I/N: of the tests that every store takes, each Nth from the Ith")
    parser.addoption("--families", default="0/1", help="I/N: of the families with cut weights, each Nth from the Ith")


def outside_share(config, option, everything):
    first, step = map(int, config.getoption(option).split("/"))
    return set(everything) - set(everything[first::step])


@pytest.hookimpl(trylast=True)  # after -m has chosen
def pytest_collection_modifyitems(config, items):
    left_out = outside_share(config, "--share", [item for item in items if "shared_store" in item.fixturenames])
    family_of = {item: item.callspec.params["family"] for item in items if item.get_closest_marker("by_family")}
    other_families = outside_share(config, "--families", list(dict.fromkeys(family_of.values())))
    items[:] = [item for item in items if item not in left_out and family_of.get(item) not in other_families]
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="no GPU"))


def pytest_collection_finish():
    gc.freeze()  # Each later collection would visit all that is imported.


def pytest_sessionfinish():
    gc.freeze()  # pytest makes five collections as it ends.


def way(name, ranks, *marks, **flags):
    """`ranks` is a count to spawn, None for an engine in this process, or "world" for one under mpirun."""
    marks += (pytest.mark.gpu,) if flags["device"] == "cuda" else ()
    return pytest.param((ranks, flags), id=name, marks=marks)


WAYS_IN = [
    *(way(f"engine-{name}", None, device="cpu", kernel=name) for name in supported_instruction_sets()),
    way("client-cpu-1", 1, pytest.mark.slow, device="cpu", threads=3),
    way("client-cpu-3", 3, device="cpu", ranks_per_node=2),
    way("client-cpu-4", 4, pytest.mark.slow, device="cpu"),
    way("world-cpu", "world", pytest.mark.mpi, device="cpu"),
    way("engine-cuda", None, device="cuda"),
    way("engine-cuda-portable", None, device="cuda", kernel="portable"),
    way("client-cuda-1", 1, device="cuda"),
    way("client-cuda-3", 3, device="cuda", ranks_per_node=2, combine="peer"),
    way("client-cuda-4", 4, device="cuda", combine="host"),
    way("world-cuda", "world", pytest.mark.mpi, device="cuda"),
]


@pytest.fixture(scope="session")
def world_flags(pytestconfig):
    """The flags of an engine under mpirun, on a given device."""
    nodes, combine = pytestconfig.getoption("--ranks-per-node"), pytestconfig.getoption("--combine")
    return lambda device: (
        COMMON_FLAGS | {"device": device, "ranks_per_node": nodes, "combine": combine if device == "cuda" else None}
    )


@pytest.fixture(scope="session", params=WAYS_IN)
def shared_store(request, world_flags):
    ranks, flags = request.param
    flags = world_flags(flags["device"]) if ranks == "world" else COMMON_FLAGS | flags
    with treedecode.spawn(ranks, **flags) if isinstance(ranks, int) else treedecode.Engine(**flags) as store:
        yield store


@pytest.fixture
def store(shared_store, monkeypatch):
    """Frees what the test created, and then checks that no memory is left in use."""
    made = []

    def remembering(method):
        def call(*arguments, **keywords):
            made.append(method(*arguments, **keywords))
            return made[-1]

        return call

    monkeypatch.setattr(treedecode.Store, "create", remembering(treedecode.Store.create))
    monkeypatch.setattr(treedecode.Sequence, "fork", remembering(treedecode.Sequence.fork))
    yield shared_store
    for seq in made:
        try:
            seq.free()
        except (treedecode.NotFound, treedecode.Unavailable):
            continue
    stats = shared_store.stats()
    assert stats["sequences"] == 0
    assert not any(rank["used_bytes"] for rank in stats["ranks"])


@pytest.fixture(scope="session")
def preloaded():
    """With these before its other arguments, a Python process on the CPU need not import torch. See preloading.py."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = str(ROOT / "tests" / "preloading.py"), f"{folder}/socket"
        with started([sys.executable, *arguments]) as server:
            printed = list(itertools.takewhile(lambda line: line != "ready\n", server.stdout))
            assert os.path.exists(arguments[1]), "".join(printed)
            yield arguments


@pytest.fixture(scope="session")
def preloaded_for(request):
    """Returns `preloaded` for the CPU, and no arguments for a GPU, because CUDA does not survive a fork."""
    return lambda device: request.getfixturevalue("preloaded") if device == "cpu" else ()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def little_slack(monkeypatch):
    """Windowed layers then drop tokens even in a short text."""
    monkeypatch.setattr(footprint, "SLACK_TOKENS", 8)
