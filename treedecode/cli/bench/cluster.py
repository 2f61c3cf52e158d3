"""`bench cluster` runs a few MPI jobs on all ranks of an allocation, one after the other, and writes a report."""

import contextlib
import shlex
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ... import checks
from ...bench.reporting import cluster_report as files
from ...comm.shares import LAYOUTS
from ...errors import Error, InvalidRequest
from ...planning import profile, this_machine
from ...service import launcher
from ...settings import Settings
from .. import flags
from ..output import err, out
from ..ranks import on_ranks
from .common import check_alone, check_installed, collect, probe
from .serving import MODEL_SHAPES
from .suite import make_empty

TOKENS, LEAST_TOKENS = [1 << 15, 1 << 17], 64


def cluster(
    directory: Annotated[Path, typer.Option("--out", help="A new or empty directory for the report.")],
    start: Annotated[
        str, typer.Option("--launcher", help="The command that starts Python on all ranks: 'mpiexec -n 8 python'.")
    ],
    shape: Annotated[str, typer.Option(help=f"One of {', '.join(MODEL_SHAPES)}, or tiny.")] = MODEL_SHAPES[0],
    tokens: Annotated[list[int], typer.Option(min=LEAST_TOKENS, help="In the context. May be repeated.")] = TOKENS,
    weights: Annotated[str, typer.Option(help=f"One of {', '.join(LAYOUTS)}.")] = "node",
    machine: Annotated[
        str | None, typer.Option("--cluster", help="The profile for `plan`.", show_default="measured in this job")
    ] = None,
    device: flags.Device = "auto",
) -> None:
    """Measure a cluster: its exactness, a model on 1, 2, 4 and more nodes beside `plan`, and the server under load."""
    checks.choice("--shape", shape, (*MODEL_SHAPES, "tiny"))
    checks.choice("--weights", weights, LAYOUTS)
    checks.choice("--device", device, ("auto", "cpu", "cuda"))
    python, lengths = _command(start), sorted(set(tokens))
    if machine is not None:
        profile.load(machine)
    check_alone()
    check_installed("openai", "server")
    check_installed("matplotlib", "bench")
    from ...bench.http.streams import under_load
    from ...bench.reporting import figures

    make_empty(directory)
    given = [f"--shape={shape}", *(f"--tokens={length}" for length in lengths), f"--weights={weights}"]
    given += [f"--device={device}", *([] if machine is None else [f"--cluster={machine}"])]

    def doctor() -> None:
        _run([*python, "-m", "treedecode", "doctor", f"--device={device}"], directory / files.DOCTOR)

    def scaling() -> None:
        _run([*python, "-m", "treedecode", "bench", "nodes", f"--out={directory}", *given])

    def server() -> None:
        rows = under_load(python, shape, lengths, weights, device)
        collect(rows, f"all ranks of the job; {shape}, weights {weights}", directory / files.SERVE)

    steps: dict[str, Callable[[], None]] = {"exactness": doctor, "nodes": scaling, "server": server}
    failures = []
    for name, step in steps.items():
        err.print(f"\nstep: {name}")
        try:
            step()
        except Error as error:
            err.print(f"error: {error}", soft_wrap=True)
            failures.append(f"The step {name} has failed, and the job's log says why.")
        list(figures.draw(directory))  # A job that runs out of time keeps a report of the earlier steps.
        files.write(directory, shlex.join(["treedecode", "bench", "cluster", *given]), failures)
    out.print(f"wrote {directory / files.REPORT}", soft_wrap=True)
    if failures:
        raise Error(f"{len(failures)} of {len(steps)} steps failed, as told above")


def _command(text: str) -> list[str]:
    with contextlib.suppress(ValueError):
        if (words := shlex.split(text)) and shutil.which(words[0]):
            return words
    raise InvalidRequest(f"--launcher must be a command that exists, such as 'mpiexec -n 8 python', not {text!r}")


def _run(command: list[str], log: Path | None = None) -> None:
    with log.open("wb") if log else contextlib.nullcontext() as file:
        status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=file, env=launcher.environment())
    if status:
        raise Error(f"{shlex.join(command)} ended with status {status}" + (f", and wrote {log}" if log else ""))


def nodes(
    directory: Annotated[Path, typer.Option("--out")],
    shape: Annotated[str, typer.Option()],
    tokens: Annotated[list[int], typer.Option()],
    weights: Annotated[str, typer.Option()],
    machine: Annotated[str | None, typer.Option("--cluster")] = None,
    device: flags.Device = "auto",
) -> None:
    """What each rank runs in one step of `bench cluster`, which has checked the flags."""
    with on_ranks(None) as comm:
        from ...bench.cluster.nodes import NodesBenchmark
        from ...comm.topology import Topology

        own_device, hardware = probe(device)
        with contextlib.closing(Topology(comm, None, Settings.rank_timeout)) as topology:
            if len(set(topology.gather(topology.node.size))) > 1:
                raise InvalidRequest("plan needs the same number of ranks on every node: set --ntasks-per-node")
            if machine is None:
                speeds = this_machine.measure_job(topology, device)
            else:
                speeds = replace(profile.load(machine), nodes=topology.nodes, ranks_per_node=topology.node.size)
            if not own_device.startswith(speeds.device):
                raise InvalidRequest(
                    f"the profile {machine!r} is for {speeds.device}, and these ranks use {own_device}"
                )
            rows = NodesBenchmark(shape, tokens, True, "bfloat16", device).on_nodes(topology, speeds, weights)
            if comm.rank:
                list(rows)
                return
            profile.save(speeds, directory / files.PROFILE)
            collect(rows, f"{hardware}; {shape}, weights {weights}", directory / files.NODES)
