"""The stores that models run against. Ranks under mpirun each have their own copy of the model."""

import importlib.util

import pytest

import treedecode

collect_ignore_glob = [] if importlib.util.find_spec("transformers") else ["test_*.py"]
WAYS_IN = [
    "engine",
    "client",
    pytest.param("world", marks=pytest.mark.mpi),
    pytest.param("engine-cuda", marks=pytest.mark.gpu),
    pytest.param("world-cuda", marks=[pytest.mark.gpu, pytest.mark.mpi]),
]


@pytest.fixture(scope="module", params=WAYS_IN)
def shared_store(request, world_flags):
    flags = world_flags("cuda" if request.param.endswith("cuda") else "cpu")
    with treedecode.spawn(3, **flags) if request.param == "client" else treedecode.Engine(**flags) as store:
        yield store


@pytest.fixture
def device(store):
    return getattr(store, "device", "cpu")
