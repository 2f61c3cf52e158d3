"""The service: `mpirun -n N python -m treedecode.serve`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from .cli import flags
from .combine.world import is_first_rank
from .errors import Error
from .service import job
from .service.endpoint import DEFAULT_FILE
from .service.options import parse_flags
from .settings import Settings

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(cls=flags.StrictCommand)
def serve(
    device: flags.Device = "auto",
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 0,
    endpoint_file: Annotated[
        Path, typer.Option(envvar="TREEDECODE_ENDPOINT", help="Where clients find the address and the token.")
    ] = Path(DEFAULT_FILE),
    cache_size: flags.CacheSize = None,
    threads: flags.Threads = None,
    ranks_per_node: flags.RanksPerNode = None,
    head_groups: flags.HeadGroups = 1,
    cpu_ranks: flags.CpuRanks = 0,
    combine: flags.Combine = "auto",
    kernel: flags.Kernel = "auto",
    rank_timeout: Annotated[
        float, typer.Option(help="Seconds that a rank may be frozen before the job ends.")
    ] = Settings.rank_timeout,
    state_dir: flags.StateDir = None,
    restore: Annotated[bool, typer.Option("--restore", help="Start from the state directory's checkpoint.")] = False,
    checkpoint_every: Annotated[
        float | None, typer.Option(help="Seconds between checkpoints.", show_default="on SIGUSR1 and at the end")
    ] = None,
    metrics_port: Annotated[int | None, typer.Option(help="Serve Prometheus metrics on this port of --host.")] = None,
    owner_pid: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Serve exact attention over a KV cache that is sharded across the ranks of an MPI job."""
    ranks = {"device": device, "cache_size": cache_size, "threads": threads, "kernel": kernel}
    tree = {"ranks_per_node": ranks_per_node, "combine": combine, "rank_timeout": rank_timeout}
    placement = {"head_groups": head_groups, "cpu_ranks": cpu_ranks}
    state = {"state_dir": state_dir, "restore": restore, "checkpoint_every": checkpoint_every}
    ports = {"host": host, "port": port, "endpoint_file": endpoint_file, "metrics_port": metrics_port}
    try:
        job.run(*parse_flags(ranks | tree | placement | state | ports), owner_pid)
    except Error as error:
        if is_first_rank():
            print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None


if __name__ == "__main__":
    app(prog_name="python -m treedecode.serve")
