"""The benchmarks of the service and of a whole model."""

import importlib.util
import itertools
import shutil
from pathlib import Path
from typing import Annotated

import typer

from ... import checks
from ...comm.shares import LAYOUTS
from ...comm.world import load_mpi
from ...errors import InvalidRequest, Unavailable
from .. import flags
from ..output import out
from ..ranks import on_ranks
from .common import Output, Ranks, check_installed, collect, probe, report

MODEL_METHODS = ("engine", "dynamic", "client", "static", "lean", "llama.cpp")
MODEL_SHAPES = ("llama-8b", "llama-70b", "llama-1b", "qwen3-30b-a3b", "qwen3.5-9b", "deepseek-v2-lite")
MODEL_TOKENS = [1 << 15, 1 << 17, 1 << 18]


def service(
    output: Output = Path("service.tsv"),
    tokens: Annotated[int, typer.Option(min=1, help="In each client's sequence.")] = 4096,
    clients: Annotated[int, typer.Option(min=1, help="Client processes that decode at once.")] = 32,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long those decode.")] = 3,
    device: flags.Device = "auto",
) -> None:
    """Time a decode step through a service of one rank, for one client and for many, and through Engine."""
    from ...bench.serving.service import measure

    rows, setting = measure(tokens, clients, seconds, device)
    report(rows, setting, output)
    out.print(f"{clients} clients: {1e6 / rows[-1].microseconds:,.0f} steps per second in all")


def phases(
    output: Output = Path("phases.tsv"),
    tokens: Annotated[list[int], typer.Option(min=1, help="May be repeated.")] = [1 << 12, 1 << 17],  # noqa: B006
    ranks: flags.Ranks = 2,
    steps: Annotated[int, typer.Option(min=1, help="Steps to take the mean of.")] = 300,
    device: flags.Device = "auto",
) -> None:
    """Split a decode step's round trip into queue, relay, attend, combine and reply."""
    from ...bench.serving.phases import measure

    report(*measure(tokens, ranks, steps, device), output)


def storage(
    output: Output = Path("storage.tsv"),
    tokens: Annotated[list[int], typer.Option(min=1, help="May be repeated.")] = [1 << 17, 10 << 17],  # noqa: B006
    ranks: flags.Ranks = 2,
    directory: Annotated[Path, typer.Option(exists=True, file_okay=False, help="On the disk to time.")] = Path(),
    device: flags.Device = "auto",
) -> None:
    """Time upload, save and load, beside a plain socket and a plain file copy."""
    from ...bench.serving.storage import measure

    report(*measure(tokens, ranks, device, directory), output)


def soak(
    output: Output = Path("soak.tsv"),
    ranks: flags.Ranks = 4,
    clients: Annotated[int, typer.Option(min=1, help="Client processes.")] = 32,
    seconds: Annotated[float, typer.Option(min=1, help="How long those work.")] = 600,
    idle_seconds: Annotated[float, typer.Option(min=0.1, help="How long the service then idles.")] = 10,
    device: flags.Device = "auto",
) -> None:
    """Check every answer and watch memory while many clients come and go; then watch idle ranks."""
    from ...bench.serving.soak import measure

    report(*measure(ranks, clients, seconds, idle_seconds, device), output)


def planning(
    output: Output = Path("planning.tsv"),
    sequences: Annotated[int, typer.Option(min=1, max=128, help="In the batch.")] = 32,
    layers: Annotated[int, typer.Option(min=1, help="In each sequence.")] = 32,
    device: flags.Device = "auto",
) -> None:
    """Time the host's part of a planned step, beside one decode call for each layer."""
    device, setting = probe(device)
    if device == "cpu":
        raise Unavailable("this needs a GPU, on which the planned step is replayed from a CUDA graph")
    from ...bench.serving.planning import measure

    report(list(measure(sequences, layers, device)), setting, output)


def _usable_methods(shape: str, device: str) -> list[str]:
    """The stock caches are filled with keys for every layer, which suits neither a hybrid nor a latent."""
    is_llama, is_plain = "llama" in shape, "llama" in shape or "a3b" in shape
    has_llama_cpp = shutil.which("llama-bench") and importlib.util.find_spec("gguf")
    needs = {
        "dynamic": is_plain,
        "static": is_plain,
        "lean": is_llama and device != "cpu",
        "llama.cpp": is_llama and device == "cpu" and has_llama_cpp,
    }
    return [name for name in MODEL_METHODS if needs.get(name, True)]


def model(
    output: Output = Path("model.tsv"),
    tokens: Annotated[list[int], typer.Option(min=1, help="Cached tokens. May be repeated.")] = MODEL_TOKENS,
    method: Annotated[
        list[str] | None, typer.Option(help=f"Of {', '.join(MODEL_METHODS)}. May be repeated.", show_default="all")
    ] = None,
    prefill: Annotated[bool, typer.Option(help="Else the cache is filled with random numbers.")] = True,
    cache_dtype: Annotated[str, typer.Option(help="For treedecode's cache.")] = "bfloat16",
    tiny: Annotated[bool, typer.Option(help="A model of two small layers, to try this out.")] = False,
    shape: Annotated[str, typer.Option(help=f"One of {', '.join(MODEL_SHAPES)}.")] = MODEL_SHAPES[0],
    share: Annotated[int, typer.Option(min=1, help="Time one rank's share of so many, without its exchanges.")] = 1,
    ranks: Ranks = None,
    ranks_per_node: flags.RanksPerNode = None,
    weights: Annotated[str, typer.Option(help=f"On several ranks, one of {', '.join(LAYOUTS)}.")] = "all",
    device: flags.Device = "auto",
) -> None:
    """Time a model with random weights on one rank beside its peers, and then cut over 2, 4 and more ranks."""
    shape, weights = checks.choice("--shape", shape, MODEL_SHAPES), checks.choice("--weights", weights, LAYOUTS)
    check_installed("transformers", "transformers")
    with on_ranks(ranks) as comm:
        from ...bench.serving.model import ModelBenchmark

        device, hardware = probe(device)
        if share > 1 and comm.size > 1:
            raise InvalidRequest("--share times one rank alone: drop it, or the other ranks")
        usable = _usable_methods(shape, device)
        default = ["engine"] if comm.size > 1 or share > 1 else usable
        methods = [checks.choice("--method", name, usable) for name in method or default]
        bench = ModelBenchmark("tiny" if tiny else shape, sorted(tokens), prefill, cache_dtype, device, share)
        setting = f"{hardware}; {bench.shape}{f', a share of {share}' * (share > 1)}; {cache_dtype}"
        several = bench.on_several_ranks(comm, weights, ranks_per_node) if comm.size > 1 else ()
        if comm.rank:
            list(several)
            return
        rows = collect(itertools.chain(bench.on_one_rank(methods, load_mpi().COMM_SELF), several), setting, output)
        report(sorted(rows, key=lambda row: row.case), setting, output)


def documents(
    output: Output = Path("documents.tsv"),
    tokens: Annotated[int, typer.Option(min=1, help="In the document.")] = 1 << 17,
    questions: Annotated[int, typer.Option(min=1, help="So many are asked.")] = 64,
    new_tokens: Annotated[int, typer.Option(min=1, help="In each answer.")] = 64,
    directory: Annotated[Path, typer.Option(exists=True, file_okay=False, help="On the disk to time.")] = Path(),
    tiny: Annotated[bool, typer.Option(help="A model of two small layers, to try this out.")] = False,
    device: flags.Device = "auto",
) -> None:
    """Time loading a stored document beside its prefill, and a batch of questions beside single ones."""
    check_installed("transformers", "transformers")
    from ...bench.serving.documents import measure

    (device, hardware), shape = probe(device), "tiny" if tiny else MODEL_SHAPES[0]
    rows, setting = measure(shape, tokens, questions, new_tokens, device, directory), f"{hardware}; {shape}"
    report(collect(rows, setting, output), setting, output)
