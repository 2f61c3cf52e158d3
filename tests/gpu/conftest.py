"""Every test here runs on an engine of one rank and again under mpirun, with CuPy's arrays and with torch's."""

import contextlib

import numpy as np
import pytest

import treedecode


class Cupy:
    def __init__(self):
        self.module = pytest.importorskip("cupy")

    def array(self, host):
        return self.module.asarray(host)

    def new_stream(self):
        return self.module.cuda.Stream(non_blocking=True)

    def stall(self, milliseconds):
        source = 'extern "C" __global__ void stall(long long n) { for (auto t = clock64(); clock64() - t < n;); }'
        self.module.RawKernel(source, "stall")((1,), (1,), (np.int64(milliseconds * 1.5e6),))

    def is_idle(self):
        return self.module.cuda.get_current_stream().done

    def capture(self, record):
        """Returns a function that replays, and what `record` returned."""
        stream = self.module.cuda.get_current_stream()
        stream.begin_capture()
        try:
            recorded = record()
        finally:
            graph = stream.end_capture()
        return graph.launch, recorded


class Torch:
    def __init__(self):
        self.module = pytest.importorskip("torch")
        if not self.module.cuda.is_available():
            pytest.skip("torch was built without CUDA")

    def array(self, host):
        return self.module.from_numpy(host).cuda()

    def new_stream(self):
        return self.module.cuda.stream(self.module.cuda.Stream())

    def stall(self, milliseconds):
        self.module.cuda._sleep(int(milliseconds * 1.5e6))

    def is_idle(self):
        return self.module.cuda.current_stream().query()

    def capture(self, record):
        graph = self.module.cuda.CUDAGraph()
        with self.module.cuda.graph(graph):
            recorded = record()
        return graph.replay, recorded


@pytest.fixture(scope="module", params=["alone", pytest.param("world", marks=pytest.mark.mpi)])
def engine(world_flags):
    with treedecode.Engine(**world_flags("cuda")) as engine:
        yield engine


@pytest.fixture
def one_node(engine):
    if engine.stats()["nodes"] > 1:
        pytest.skip("needs all ranks on one node")


@pytest.fixture(params=[Cupy, Torch])
def library(request, engine):
    """Its current stream is not the default one."""
    library = request.param()
    with library.new_stream():
        yield library


@pytest.fixture
def seq(engine):
    seq = engine.create(kv_heads=2, head_dim=128, dtype="float16", layers=2)
    yield seq
    with contextlib.suppress(treedecode.NotFound):
        seq.free()
