"""The benchmarks of the kernels on one device."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from ... import checks
from ...bench.harness import Row
from ...bench.harness.cases import CASES, FORK_CASES, PREFILL_CASES, TRAFFIC_CASES, VARIANT_CASES
from ...engine.resources import usable_cores
from ...errors import InvalidRequest, Unavailable
from ...sizes import format_size, parse_size
from .. import flags
from ..ranks import on_ranks
from .common import Output, Peers, Ranks, check_installed, check_multiple, collect, probe, report

KERNEL_CASES = CASES | VARIANT_CASES | FORK_CASES
USUAL_TRAFFIC_CASES = ("gqa-4k", "gqa-128k", "int8-128k", "8k")


def _cases(names: Iterable[str], default: str) -> Any:
    return typer.Argument(help=f"Of {', '.join(names)}.", show_default=default)


def kernel(
    cases: Annotated[list[str] | None, _cases(KERNEL_CASES, "all; gqa-128k on CPUs")] = None,
    output: Output = Path("kernel.tsv"),
    device: flags.Device = "auto",
    kernel: flags.Kernel = "auto",
    ranks: Ranks = None,
    peers: Peers = True,
) -> None:
    """Time attention on one GPU, or on the cores of one or more CPU ranks."""
    names = [checks.choice("a case", name, KERNEL_CASES) for name in cases or []]
    with on_ranks(ranks) as comm:
        device, hardware = probe(device, kernel)
        if device == "cpu" and VARIANT_CASES.keys() & names:
            raise InvalidRequest(f"these cases are for GPUs: {', '.join(VARIANT_CASES)}")
        if device != "cpu" and comm.size > 1:
            raise InvalidRequest("on GPUs this times one rank: use `bench combine` for several, or --device cpu")
        names = names or (["gqa-128k"] if device == "cpu" else [*KERNEL_CASES])
        setting = f"{hardware}; kernel {kernel}"
        rows = collect(_kernel_rows(names, device, kernel, peers), setting, output)
        if comm.rank == 0:  # The other ranks have no rows.
            report(rows, setting, output)


def _kernel_rows(names: list[str], device: str, kernel: str, peers: bool) -> Iterator[Row]:
    if device == "cpu":
        from ...bench.kernels.cpu_decode import measure
    else:
        from ...bench.kernels import gpu_variants
        from ...bench.kernels.gpu_decode import measure
    for name in names:
        if case := (CASES | FORK_CASES).get(name):
            yield from (row._replace(**case.minimum_work) for row in measure(name, case, kernel, peers))
        else:
            yield from gpu_variants.measure(name, VARIANT_CASES[name], kernel)


def prefill(
    cases: Annotated[list[str] | None, _cases(PREFILL_CASES, "all; 8k on CPUs")] = None,
    output: Output = Path("prefill.tsv"),
    device: flags.Device = "auto",
    kernel: flags.Kernel = "auto",
    peers: Peers = True,
) -> None:
    """Time causal prefill on one GPU or one CPU rank."""
    from ...bench.kernels.prefill import measure

    names = [checks.choice("a case", name, PREFILL_CASES) for name in cases or []]
    device, hardware = probe(device, kernel)
    names, setting = names or (["8k"] if device == "cpu" else [*PREFILL_CASES]), f"{hardware}; kernel {kernel}"
    report(collect(measure(names, device, kernel, peers), setting, output), setting, output)


def ladder(
    output: Output = Path("ladder.tsv"),
    tokens: Annotated[int, typer.Option(min=4096, help="A multiple of 4096.")] = 1 << 17,
    device: flags.Device = "auto",
) -> None:
    """Time one step as sequential C, with vector instructions, threads and ranks, and as unfused and fused CUDA."""
    from ...bench.kernels.ladder import measure

    check_multiple(tokens, 4096)
    device, setting = probe(device)
    if device != "cpu":
        check_installed("torch", "transformers")
    report(collect(measure(tokens, usable_cores(), device), setting, output), setting, output)


def fusion(
    output: Output = Path("fusion.tsv"),
    memory: Annotated[
        str | None, typer.Option(help="What a prefill has to fit, as 16GiB.", show_default="a fifth of what is free")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="A series ends at the first call that takes longer.")] = 5,
    device: flags.Device = "auto",
) -> None:
    """Time fused against unfused prefill and weights, and find the longest sequence and largest batch that fit."""
    check_installed("torch", "transformers")
    from ...bench.kernels.fusion import TorchDevice, measure

    device, hardware = probe(device)
    most = TorchDevice(device).free_bytes() // 5  # The first size that does not fit takes up to four times as much.
    size = most if memory is None else parse_size("--memory", memory)
    if size > most:
        raise InvalidRequest(f"--memory can be {format_size(most)} at most here: the search goes well beyond it")
    setting = f"{hardware}; within {format_size(size)}"
    report(collect(measure(TorchDevice(device), size, seconds), setting, output), setting, output)


def traffic(
    cases: Annotated[list[str] | None, _cases(TRAFFIC_CASES, " ".join(USUAL_TRAFFIC_CASES))] = None,
    output: Output = Path("traffic.tsv"),
    device: flags.Device = "auto",
) -> None:
    """Count the bytes that decode and prefill move through a GPU's memory, with Nsight Compute."""
    from ...bench.kernels.traffic import measure, why_no_profiler

    names = [checks.choice("a case", name, TRAFFIC_CASES) for name in cases or USUAL_TRAFFIC_CASES]
    device, hardware = probe(device)
    if reason := why_no_profiler(device):
        raise Unavailable(f"cannot count memory traffic: {reason}")
    setting = f"{hardware}; under Nsight Compute"
    report(collect(measure(names, device), setting, output), setting, output)
