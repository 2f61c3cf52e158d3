"""The benchmarks of a cache on several ranks."""

from pathlib import Path
from typing import Annotated

import typer

from ...bench.harness.processes import describe_ranks
from ...engine.engine import Engine
from ...errors import InvalidRequest
from ...kernels.abi import PAGE_TOKENS
from .. import flags
from ..ranks import on_ranks
from .common import Output, Ranks, check_multiple, collect, report


def combine(
    output: Output = Path("combine.tsv"),
    ranks: Ranks = None,
    tokens: Annotated[int, typer.Option(min=PAGE_TOKENS, help=f"Per rank; a multiple of {PAGE_TOKENS}.")] = 4096,
    repeats: Annotated[int, typer.Option(min=1, help="Calls to take the median of.")] = 300,
    device: flags.Device = "auto",
    combine: flags.Combine = "auto",
    ranks_per_node: flags.RanksPerNode = None,
) -> None:
    """Time the tree against three all-reduces, Ring Attention and a ring of states."""
    check_multiple(tokens, PAGE_TOKENS)
    with on_ranks(ranks) as comm:
        if comm.size == 1:
            raise InvalidRequest("one rank has nothing to combine: pass --ranks 4, or run this under mpirun")
        from ...bench.collectives.combine import measure

        engine_flags = {"device": device, "combine": combine, "ranks_per_node": ranks_per_node}
        rows, setting = measure(comm, tokens, repeats, engine_flags)
        if comm.rank == 0:
            report(rows, setting, output)


def scaling(
    output: Output = Path("scaling.tsv"),
    ranks: Ranks = None,
    tokens: Annotated[int, typer.Option(min=PAGE_TOKENS, help="On all ranks together.")] = 1 << 17,
    repeats: Annotated[int, typer.Option(min=1, help="Calls to take the median of.")] = 20,
) -> None:
    """Time, traffic and memory on 1, 2, 4, ... CPU ranks: the tree, a head split, three all-reduces and both rings."""
    with on_ranks(ranks) as comm:
        if tokens < PAGE_TOKENS * comm.size:
            raise InvalidRequest(f"--tokens must be at least {PAGE_TOKENS} for each of {comm.size} ranks, not {tokens}")
        from ...bench.collectives.scaling import measure

        rows, setting = measure(comm, tokens, repeats), f"up to {comm.size} CPU ranks of one thread; {tokens} tokens"
        if comm.rank == 0:
            report(sorted(collect(rows, setting, output), key=lambda row: row.case), setting, output)
        else:
            list(rows)


def paper(
    output: Output = Path("paper.tsv"),
    tokens: Annotated[int, typer.Option(min=80_000, help="Measure up to so many, as far as they fit.")] = 5_120_000,
    device: flags.Device = "auto",
) -> None:
    """Time the Tree Attention paper's setting on one device, and project it to 8 to 128 H100s."""
    from ...bench.collectives.paper import measured, projected

    with Engine(device=device) as engine:
        setting = f"measured on {describe_ranks(engine)}"
        rows = collect(measured(engine, tokens), setting, output)
    report([*rows, *projected()], setting, output)


def placement(
    output: Output = Path("placement.tsv"),
    tokens: Annotated[int, typer.Option(min=4096, help="A multiple of 4096.")] = 1 << 17,
    ranks: flags.Ranks = 1,
    cpu_ranks: Annotated[int, typer.Option(min=0, help="Also time with so many CPU ranks beside the GPU's.")] = 0,
    device: flags.Device = "auto",
) -> None:
    """Time head groups, reproducible sequences, and a cache that outgrows the GPUs."""
    from ...bench.collectives.placement import measure

    check_multiple(tokens, 4096)
    report(*measure(tokens, ranks, cpu_ranks, device), output)
