"""`treedecode bench`."""

from collections.abc import Callable

import typer

from ..output import reporting_errors
from .device import fusion, kernel, ladder, model, prefill, traffic
from .everything import draw, run_all
from .serving import phases, service, soak, storage
from .sharding import combine, paper, placement, scaling

app = typer.Typer(help="Measure treedecode beside its peers. Results are checked first.", no_args_is_help=True)
app.command("all")(reporting_errors(run_all))
app.command("report")(reporting_errors(draw))
BENCHMARKS: list[Callable[..., None]] = [
    *(kernel, prefill, ladder, fusion, traffic, model),
    *(combine, scaling, paper, placement),
    *(service, phases, storage, soak),
]
for command in BENCHMARKS:
    app.command()(reporting_errors(command))
