"""NVTX ranges."""

import sys

import pytest
from support import run

PROGRAM = """
import nvtx, numpy as np, treedecode

class Recording(nvtx.annotate):
    def __call__(self, function):
        def recorded(*arguments, **keywords):
            print("range", function.__qualname__)
            return function(*arguments, **keywords)
        return super().__call__(recorded)

nvtx.annotate = Recording
with treedecode.Engine(device="cpu") as engine:
    print(engine.create(kv_heads=1, head_dim=1, dtype="float32").decode(*np.full((3, 1, 1, 1), 7.0)).item())
"""


def test_ranges_are_there_only_when_asked_for():
    pytest.importorskip("nvtx")
    command = sys.executable, "-c", PROGRAM
    assert run(command, TREEDECODE_NVTX="1").endswith("range Attention.step\nrange CpuBackend.attend\n7.0\n")
    assert run(command) == "7.0\n"
    assert "TREEDECODE_NVTX must be" in run(command, succeeds=False, TREEDECODE_NVTX="yes")
