"""The service: `mpirun -n N python -m treedecode.serve`."""

import inspect
import sys
from dataclasses import fields
from typing import Annotated, Any

import typer

from .cli import flags
from .combine.world import is_first_rank
from .errors import Error
from .service import job
from .settings import ServiceSettings

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def serve(owner_pid: Annotated[int | None, typer.Option(hidden=True)] = None, **given: Any) -> None:
    """Serve exact attention over a KV cache that is sharded across the ranks of an MPI job."""
    try:
        job.run(ServiceSettings.parse(given), owner_pid)
    except Error as error:
        if is_first_rank():
            print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None


# typer takes a command's flags from its signature, so `**given` is replaced there by one parameter per setting.
_parameters = [inspect.signature(serve).parameters["owner_pid"], *map(flags.parameter, fields(ServiceSettings))]
vars(serve)["__signature__"] = inspect.Signature(_parameters)
app.command(cls=flags.StrictCommand)(serve)

if __name__ == "__main__":
    app(prog_name="python -m treedecode.serve")
