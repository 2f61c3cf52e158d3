"""`treedecode bench`."""

import functools
from collections.abc import Callable
from typing import Any

import typer

from ..output import check_writable, reporting_errors
from .cluster import cluster, nodes
from .collectives import combine, paper, placement, scaling
from .common import check_alone
from .http import questions, serve, token
from .kernels import fusion, kernel, ladder, prefill, traffic
from .serving import documents, model, phases, planning, service, soak, storage
from .suite import draw, run_all

BENCHMARKS: list[Callable[..., None]] = [
    *(kernel, prefill, ladder, fusion, traffic, planning, model),
    *(combine, scaling, paper, placement),
    *(service, phases, storage, soak),
    *(documents, serve, token, questions),
]


def _checked(benchmark: Callable[..., None]) -> Callable[..., None]:
    """Makes the checks that all benchmarks start with."""

    @functools.wraps(benchmark)
    def run(**arguments: Any) -> None:
        check_writable(arguments["output"])
        if benchmark not in (kernel, combine, scaling, model):  # Only these can run under mpirun.
            check_alone()
        benchmark(**arguments)

    return run


app = typer.Typer(help="Measure treedecode beside its peers. Results are checked first.", no_args_is_help=True)
app.command("all")(reporting_errors(run_all))
app.command("report")(reporting_errors(draw))
app.command()(reporting_errors(cluster))
app.command(hidden=True)(reporting_errors(nodes))
for command in BENCHMARKS:
    app.command()(reporting_errors(_checked(command)))
