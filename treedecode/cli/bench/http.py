"""The benchmarks of the model server."""

from pathlib import Path
from typing import Annotated

import typer

from ... import checks
from ...settings import CACHE_DTYPES, MODEL_DTYPES
from .. import flags
from .common import Output, check_installed, collect, probe, report

TOKEN_SHAPES = ("llama-8b", "llama-1b", "llama-135m", "qwen3-30b-a3b", "deepseek-v2-lite", "tiny")


def serve(
    output: Output = Path("serve.tsv"),
    tiny: Annotated[
        bool, typer.Option(help="A model of two small layers, and short prompts, to try this out.")
    ] = False,
    device: flags.Device = "auto",
) -> None:
    """Time the streams of a model server with Llama-3.1-8B's shape, beside Document and a lean step."""
    check_installed("openai", "server")
    from ...bench.http.streams import measure

    (device, hardware), shape = probe(device), "tiny" if tiny else "llama-8b"
    setting = f"{hardware}; {shape}"
    report(sorted(collect(measure(shape, device), setting, output), key=lambda row: row.case), setting, output)


def token(
    output: Output = Path("token.tsv"),
    tokens: Annotated[list[int], typer.Option(min=2, help="Cached tokens. May be repeated.")] = [1 << 12, 1 << 17],  # noqa: B006
    shape: Annotated[str, typer.Option(help=f"One of {', '.join(TOKEN_SHAPES)}.")] = TOKEN_SHAPES[0],
    ranks: flags.Ranks = 1,
    cache_dtype: Annotated[str, typer.Option(help=f"One of {', '.join(CACHE_DTYPES)}.")] = "bfloat16",
    device: flags.Device = "auto",
) -> None:
    """Split the time of a served token among its kernels, beside the floors of the weights and the cache."""
    checks.choice("--shape", shape, TOKEN_SHAPES)
    checks.choice("--cache-dtype", cache_dtype, CACHE_DTYPES)
    check_installed("openai", "server")
    from ...bench.http.token import measure

    first, hardware = probe(device)
    setting = f"{hardware}; {shape} on {ranks} rank(s); {cache_dtype} cache"
    rows = measure(shape, sorted(set(tokens)), ranks, cache_dtype, device, first)
    report(collect(rows, setting, output), setting, output)


def questions(
    output: Output = Path("questions.tsv"),
    model: Annotated[str, typer.Option(help="A chat model.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    dtype: Annotated[str, typer.Option(help=f"One of {', '.join(MODEL_DTYPES)}.")] = "float32",
    tokens: Annotated[int, typer.Option(min=1, help="In the document.")] = 4096,
    clients: Annotated[int, typer.Option(min=1, help="So many ask at once.")] = 8,
    requests: Annotated[int, typer.Option(min=1, help="Of all clients together.")] = 32,
    peers: Annotated[bool, typer.Option(help="Also time `transformers serve`.")] = True,
    device: flags.Device = "auto",
) -> None:
    """Time questions about one shared document, beside `transformers serve`."""
    checks.choice("--dtype", dtype, MODEL_DTYPES)
    check_installed("openai", "server")
    if peers:
        check_installed("accelerate", "bench")
        check_installed("fastapi", "bench")
    from ...bench.http.questions import Questions

    device, hardware = probe(device)
    rows, setting = Questions(model, tokens, clients, requests, device, dtype).measure(peers), f"{hardware}; {model}"
    report(collect(rows, setting, output), setting, output)
