"""The program that `bench traffic` runs under the profiler. Takes a case and a GPU, and prints the call's error."""

import sys

from cupy.cuda import runtime

from ..engine.engine import Engine
from .cases import TRAFFIC_CASES
from .prefill import Gpu, Sample
from .results import OURS


def main(name: str, device: str) -> None:
    case = TRAFFIC_CASES[name]
    with Engine(device=device, cache_size=int(1.1 * case.cache_bytes)) as engine:
        gpu = Gpu()
        q = gpu.random(case, 0, case.q_tokens, case.q_heads)
        k, v = (gpu.random(case, seed, *case.lengths, case.kv_heads) for seed in (1, 2))
        seq = engine.create(**case.geometry)
        seq.append(k, v)
        seq.attend(q)  # compiles the kernel and takes its workspace
        gpu.wait()
        runtime.profilerStart()
        out = seq.attend(q)
        gpu.wait()
        runtime.profilerStop()
        print(Sample(case, gpu, seq, q, k, v).error(OURS, out))


if __name__ == "__main__":
    main(*sys.argv[1:])
