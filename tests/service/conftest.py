import pytest
from support import service
from wire import Wire

import treedecode


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    """Of a service of three ranks on two nodes."""
    with service(tmp_path_factory.mktemp("service"), 3, "--ranks-per-node=2", "--state-dir=state") as (_, endpoint):
        yield endpoint


@pytest.fixture
def wire(endpoint):
    with Wire(endpoint) as wire:
        yield wire


@pytest.fixture
def client(endpoint):
    with treedecode.connect(endpoint) as client:
        yield client
