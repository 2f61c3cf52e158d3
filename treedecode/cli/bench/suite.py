"""`bench all` and `bench report`."""

import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from ...bench.kernels.traffic import why_no_profiler
from ...engine.resources import usable_cores
from ...errors import Error, InvalidRequest
from .. import flags
from ..output import err, out
from .common import check_alone, check_installed, probe

MODEL_BENCHMARKS = {"model": "transformers", "documents": "transformers", "serve": "openai", "token": "openai"}
MODEL_GPU_BYTES = 75 << 30  # It holds the weights and 256K tokens of stock transformers' cache.


def run_all(
    directory: Annotated[Path, typer.Option("--out", help="A new or empty directory for the TSV files.")],
    quick: Annotated[bool, typer.Option("--quick", help="Small sizes, which only show that all works.")] = False,
    device: flags.Device = "auto",
) -> None:
    """Run every benchmark that this machine can, each in a process of its own."""
    check_alone()
    if probe(device)[0] == "cpu":  # A GPU stays unnumbered, or all ranks would share the first.
        device = "cpu"
    failed = []
    make_empty(directory)
    for command, arguments in _arguments(device, directory, quick).items():
        if skip_reason := _skip_reason(command, device, quick):
            err.print(f"\nskipped {command}: {skip_reason}")
            continue
        line = ["treedecode", "bench", command, *arguments, f"--output={directory / command}.tsv"]
        err.print(f"\n{shlex.join(line)}", soft_wrap=True)
        # `os.environ` lacks the variables that Open MPI has set from C, with which a child's `mpirun` would fail.
        if subprocess.call([sys.executable, "-m", *line], env=os.environ):
            failed.append(command)
    if failed:
        raise Error(f"these failed, as told above: {', '.join(failed)}. The other tables are in {directory}")
    out.print(f"\nTo draw the figures: {shlex.join(['treedecode', 'bench', 'report', str(directory)])}", soft_wrap=True)


def _arguments(device: str, directory: Path, quick: bool) -> dict[str, list[str]]:
    ranks = f"--ranks={2 if device == 'cpu' and usable_cores() < 4 else 4}"
    full_and_quick = {
        "kernel": ("gqa-4k gqa-16k gqa-128k" if device == "cpu" else "", "gqa-4k"),
        "prefill": ("1k 8k" if device == "cpu" else "", "1k"),
        "ladder": ("", "--tokens=4096"),
        "fusion": ("", "--memory=128MiB --seconds=0.02"),
        "traffic": ("", "gqa-4k"),
        "combine": (ranks, f"{ranks} --tokens=512 --repeats=10"),
        "scaling": (f"--ranks={max(usable_cores(), 2)}", "--ranks=2 --tokens=1024 --repeats=5"),
        "paper": ("", "--tokens=80000"),
        "placement": ("--ranks=2" if device == "cpu" else "--cpu-ranks=2", "--ranks=2 --tokens=4096"),
        "service": ("", "--tokens=64 --clients=2 --seconds=0.2"),
        "phases": ("", "--tokens=4096 --steps=20"),
        "storage": ("", "--tokens=1000"),
        "soak": ("", "--ranks=2 --clients=3 --seconds=1 --idle-seconds=0.1"),
        "planning": ("", "--sequences=2 --layers=2"),
        "model": ("", "--tiny --tokens=200 --method=engine --method=dynamic --method=client"),
        "documents": ("", "--tiny --tokens=200 --questions=3 --new-tokens=3"),
        "serve": ("", "--tiny"),
        "token": ("", "--shape=tiny --tokens=200"),
    }
    on_disk = [f"--device={device}", f"--directory={directory}"]
    further = {"scaling": [], "storage": on_disk, "documents": on_disk}
    return {
        command: sizes[quick].split() + further.get(command, [f"--device={device}"])
        for command, sizes in full_and_quick.items()
    }


def _skip_reason(command: str, device: str, quick: bool) -> str | None:
    needed = {"fusion": "torch"} | MODEL_BENCHMARKS
    package = "torch" if command == "ladder" and device != "cpu" else needed.get(command)
    if package and not importlib.util.find_spec(package):
        return f"{package} is not installed"
    if command == "planning" and device == "cpu":
        return "it needs a GPU"
    if command in MODEL_BENCHMARKS and not quick:
        gpu_bytes = 0 if device == "cpu" else importlib.import_module("cupy").cuda.runtime.memGetInfo()[1]
        return None if gpu_bytes >= MODEL_GPU_BYTES else "it needs a GPU of 80 GB"
    return why_no_profiler(device) if command == "traffic" else None


def make_empty(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidRequest(f"cannot make the directory {directory} ({error.strerror})") from error
    if any(directory.glob("*.tsv")):
        raise InvalidRequest(f"{directory} already holds tables, which would be lost or mixed in: name another")


def draw(
    directory: Annotated[Path, typer.Argument(exists=True, file_okay=False, writable=True, help="Of `bench all`.")],
) -> None:
    """Draw figures from a directory's TSV files, and put them beside those."""
    check_installed("matplotlib", "bench")
    from ...bench.reporting import figures

    drawn = list(figures.draw(directory))
    if not drawn:
        raise InvalidRequest(f"{directory} has none of the tables that `treedecode bench all --out` writes")
    for path in drawn:
        out.print(f"wrote {path}", soft_wrap=True)
