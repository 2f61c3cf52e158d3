"""The benchmarks of the service."""

from pathlib import Path
from typing import Annotated

import typer

from .. import flags
from ..output import check_writable, out
from .common import Output, check_alone, described, report


def service(
    output: Output = Path("service.tsv"),
    tokens: Annotated[int, typer.Option(min=1, help="In each client's sequence.")] = 4096,
    clients: Annotated[int, typer.Option(min=1, help="Client processes that decode at once.")] = 32,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long those decode.")] = 3,
    device: flags.Device = "auto",
) -> None:
    """Time a decode step through a service of one rank, for one client and for many, and through Engine."""
    from ...bench.service import measure

    check_writable(output)
    check_alone()
    rows, stats = measure(tokens, clients, seconds, device)
    report(rows, f"{described(stats)}; {tokens} tokens", output)
    out.print(f"{clients} clients: {1e6 / rows[-1].microseconds:,.0f} steps per second in all")


def phases(
    output: Output = Path("phases.tsv"),
    tokens: Annotated[list[int], typer.Option(min=1, help="May be repeated.")] = [1 << 12, 1 << 17],  # noqa: B006
    ranks: flags.Ranks = 2,
    steps: Annotated[int, typer.Option(min=1, help="Steps to take the mean of.")] = 300,
    device: flags.Device = "auto",
) -> None:
    """Split a decode step's round trip into queue, relay, attend, combine and reply."""
    from ...bench.phases import measure

    check_writable(output)
    check_alone()
    rows, stats = measure(tokens, ranks, steps, device)
    report(rows, described(stats), output)


def storage(
    output: Output = Path("storage.tsv"),
    tokens: Annotated[list[int], typer.Option(min=1, help="May be repeated.")] = [1 << 17, 10 << 17],  # noqa: B006
    ranks: flags.Ranks = 2,
    directory: Annotated[Path, typer.Option(exists=True, file_okay=False, help="On the disk to time.")] = Path(),
    device: flags.Device = "auto",
) -> None:
    """Time upload, save and load, beside a plain socket and a plain file copy."""
    from ...bench.storage import measure

    check_writable(output)
    check_alone()
    rows, stats = measure(tokens, ranks, device, directory)
    report(rows, described(stats), output)


def soak(
    output: Output = Path("soak.tsv"),
    ranks: flags.Ranks = 4,
    clients: Annotated[int, typer.Option(min=1, help="Client processes.")] = 32,
    seconds: Annotated[float, typer.Option(min=1, help="How long those work.")] = 600,
    idle_seconds: Annotated[float, typer.Option(min=0.1, help="How long the service then idles.")] = 10,
    device: flags.Device = "auto",
) -> None:
    """Check every answer and watch memory while many clients come and go; then watch idle ranks."""
    from ...bench.soak import measure

    check_writable(output)
    check_alone()
    rows, stats = measure(ranks, clients, seconds, idle_seconds, device)
    report(rows, described(stats), output)
