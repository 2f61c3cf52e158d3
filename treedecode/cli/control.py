"""Commands for a running service."""

import contextlib
import json
from typing import Annotated, Any

import typer

from ..errors import SnapshotError
from ..service.client.discovery import open_channel, stop_service
from ..sizes import format_size
from . import flags
from .output import out, print_table, print_topology

TIMEOUT_SECONDS = 60


def status(
    endpoint: flags.Endpoint = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show a running service's ranks, memory and sequences, and a model server's URL and model."""
    with contextlib.closing(open_channel(endpoint, None, TIMEOUT_SECONDS)) as channel:
        stats, named = channel.call("stats"), channel.call("describe")
    if as_json:
        print(json.dumps(stats | {"named": named}, indent=2))
        return
    if "url" in stats:
        out.print(f"serving {stats['model']} at {stats['url']}", soft_wrap=True)
    print_topology(stats)
    out.print(f"{stats['sequences']} sequence(s), {len(named)} of them named")
    if named:
        columns = ["name", "tokens", "layers", "kv_heads", "head_dim", "dtype"]
        rows = ([*(_cell(entry[column]) for column in columns), format_size(entry["bytes"])] for entry in named)
        print_table([*columns, "size"], rows)


def _cell(value: Any) -> Any:
    """A size that differs between layers is shown as its distinct values, such as 8/2."""
    return "/".join(map(str, dict.fromkeys(value))) if isinstance(value, list) else value


def stop(
    endpoint: flags.Endpoint = None,
    checkpoint: Annotated[bool, typer.Option(help="First save the named sequences, if it has a --state-dir.")] = True,
) -> None:
    """Stop a running service."""
    try:
        stop_service(endpoint, TIMEOUT_SECONDS, checkpoint)
    except SnapshotError as error:
        raise SnapshotError(f"{error}. The service still runs: fix that, or stop it with --no-checkpoint") from error
    out.print("stopped")
