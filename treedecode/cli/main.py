"""The entry point of `treedecode COMMAND`."""

from collections.abc import Callable

import typer

from .attend import attend
from .bench import app as bench
from .chat import chat
from .control import status, stop
from .demo import demo
from .doctor import doctor
from .documents import app as documents
from .flags import StrictCommand
from .generate import generate
from .output import escape_what_cannot_be_encoded, reporting_errors
from .plan import plan
from .score import score
from .serve import serve

app = typer.Typer(
    help="Exact attention over KV caches too large for one device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
COMMANDS: list[Callable[..., None]] = [demo, attend, generate, score, chat, serve, status, stop, doctor, plan]
for command in COMMANDS:
    app.command()(reporting_errors(command))
app.add_typer(documents, name="documents")
app.add_typer(bench, name="bench")
for registered in (*app.registered_commands, *documents.registered_commands, *bench.registered_commands):
    registered.cls = StrictCommand
app.callback()(escape_what_cannot_be_encoded)
