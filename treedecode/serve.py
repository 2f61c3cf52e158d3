"""The service: `mpirun -n N python -m treedecode.serve`."""

import importlib.util
import sys
from typing import Annotated, Any

import typer

from .cli import flags
from .comm.world import is_first_rank
from .errors import Error, Unavailable
from .service import job
from .service.tenant import Tenant
from .settings import ServiceSettings

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _model_server(settings: ServiceSettings) -> Tenant:
    for package in ("transformers", "llguidance", "msgspec", "pydantic", "starlette", "uvicorn"):
        if not importlib.util.find_spec(package):
            raise Unavailable(f"--model needs the package {package}: install treedecode with the extra server")
    from .serving.server import ModelServer

    return ModelServer(settings)


@app.command(cls=flags.StrictCommand)
@flags.taking_service_flags
def serve(owner_pid: Annotated[int | None, typer.Option(hidden=True)] = None, **given: Any) -> None:
    """Serve exact attention over a KV cache that is sharded across the ranks of an MPI job.

    With --model, also serve that model over OpenAI's HTTP API.
    """
    try:
        settings = ServiceSettings.parse(given)
        job.run(settings, owner_pid, _model_server(settings) if settings.model else None)
    except Error as error:
        if is_first_rank():
            print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None


if __name__ == "__main__":
    app(prog_name="python -m treedecode.serve")
