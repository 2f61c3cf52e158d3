"""The benchmarks of the model server."""

from pathlib import Path
from typing import Annotated

import typer

from ... import checks
from ...settings import MODEL_DTYPES
from .. import flags
from .common import Output, check_installed, collect, probe, report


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
