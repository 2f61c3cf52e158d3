"""The program that `bench traffic` runs under the profiler. Takes a case and a GPU, and prints the call's error."""

import sys

from cupy.cuda import runtime

from ... import Engine
from ..harness import OURS
from ..harness.arrays import random_inputs
from ..harness.cases import TRAFFIC_CASES
from .prefill import SpotCheck


def main(name: str, device: str) -> None:
    case = TRAFFIC_CASES[name]
    with Engine(device=device, cache_size=int(1.1 * case.cache_bytes)) as engine:
        q, k, v = random_inputs(case, device)
        seq = case.filled(engine, k, v)
        seq.attend(q)  # This compiles the kernel and allocates its workspace.
        runtime.deviceSynchronize()
        runtime.profilerStart()
        out = seq.attend(q)
        runtime.deviceSynchronize()
        runtime.profilerStop()
        print(SpotCheck(case, seq, q, k, v).error(OURS, out))


if __name__ == "__main__":
    main(*sys.argv[1:])
