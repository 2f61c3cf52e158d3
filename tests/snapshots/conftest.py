import functools

import pytest
from support import DEVICES

import treedecode


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def start(state):
    """Starts a store on `state`: a service of so many ranks, or an engine."""

    def start(ranks=None, **flags):
        make = functools.partial(treedecode.spawn, ranks) if ranks else treedecode.Engine
        return make(**{"device": "cpu", "cache_size": "128MiB", "state_dir": state} | flags)

    return start
