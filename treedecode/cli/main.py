"""The entry point of `treedecode COMMAND`."""

import io
import sys
from collections.abc import Callable

import typer

from .attend import attend
from .bench import app as bench
from .control import status, stop
from .demo import demo
from .doctor import doctor
from .flags import StrictCommand
from .generate import generate
from .output import reporting_errors
from .plan import plan

app = typer.Typer(
    help="Exact attention over KV caches too large for one device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
COMMANDS: list[Callable[..., None]] = [demo, attend, generate, status, stop, doctor, plan]
for command in COMMANDS:
    app.command()(reporting_errors(command))
app.add_typer(bench, name="bench")
for registered in (*app.registered_commands, *bench.registered_commands):
    registered.cls = StrictCommand


@app.callback()
def escape_what_cannot_be_encoded() -> None:
    # Batch jobs often run under a locale that lacks the characters of an answer or a name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
