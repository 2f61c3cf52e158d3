"""`treedecode COMMAND`."""

import typer

from .attend import attend
from .bench import app as bench
from .control import status, stop
from .demo import demo
from .doctor import doctor
from .generate import generate
from .output import reporting_errors
from .plan import plan

app = typer.Typer(
    help="Exact attention over KV caches too large for one device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(reporting_errors(demo))
app.command()(reporting_errors(attend))
app.command()(reporting_errors(generate))
app.command()(reporting_errors(status))
app.command()(reporting_errors(stop))
app.command()(reporting_errors(doctor))
app.command()(reporting_errors(plan))
app.add_typer(bench, name="bench")
