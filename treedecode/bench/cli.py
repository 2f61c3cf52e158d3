"""`treedecode bench`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .. import checks
from ..cli import flags
from ..cli.output import check_writable, err, out, reporting_errors
from ..cli.ranks import on_ranks
from ..combine.world import world
from ..engine.engine import Engine
from ..errors import InvalidRequest
from ..kernels.abi import BLOCK_BYTES, PAGE_TOKENS
from .cases import CASES, PREFILL_CASES, VARIANT_CASES
from .results import report, save

app = typer.Typer(help="Measure treedecode beside its peers. Results are checked first.", no_args_is_help=True)
Output = Annotated[Path, typer.Option("--output", "-o", help="The TSV file to write.")]
Ranks = Annotated[
    int | None, typer.Option(min=1, help="Start so many ranks on this machine.", show_default="those of mpirun")
]
Peers = Annotated[bool, typer.Option(help="Also time the other libraries that are installed.")]
MODEL_METHODS = ("engine", "dynamic", "client", "static")


@app.command()
@reporting_errors
def kernel(
    cases: Annotated[
        list[str] | None,
        typer.Argument(help=f"Of {', '.join(CASES | VARIANT_CASES)}.", show_default="all; gqa-128k on CPUs"),
    ] = None,
    output: Output = Path("kernel.tsv"),
    device: flags.Device = "auto",
    kernel: flags.Kernel = "auto",
    ranks: Ranks = None,
    peers: Peers = True,
) -> None:
    """Time attention on one GPU, or on the cores of one or more CPU ranks."""
    names = [checks.choice("a case", name, CASES | VARIANT_CASES) for name in cases or []]
    check_writable(output)
    with on_ranks(ranks) as comm:
        with Engine(device=device, kernel=kernel, cache_size=BLOCK_BYTES) as engine:
            stats, on_cpus = engine.stats(), engine.device == "cpu"
        if on_cpus and VARIANT_CASES.keys() & names:
            raise InvalidRequest(f"these cases are for GPUs: {', '.join(VARIANT_CASES)}")
        if on_cpus:
            from .cpu_kernel import measure
        elif comm.size > 1:
            raise InvalidRequest("on GPUs this times one rank: use `bench combine` for several, or --device cpu")
        else:
            from . import gpu_variants
            from .gpu_kernel import measure
        rows, setting = [], f"{_described(stats)}; kernel {kernel}"
        for name in names or (["gqa-128k"] if on_cpus else CASES | VARIANT_CASES):
            if comm.rank == 0:
                err.print(f"timing {name}")
            if name in CASES:
                rows += measure(name, CASES[name], kernel, peers)
            else:
                rows += gpu_variants.measure(name, VARIANT_CASES[name], kernel)
            if comm.rank == 0:
                save(rows, setting, output)  # a job that runs out of time keeps what it has measured
        if comm.rank == 0:
            report(rows, setting, output)


@app.command()
@reporting_errors
def prefill(
    cases: Annotated[
        list[str] | None, typer.Argument(help=f"Of {', '.join(PREFILL_CASES)}.", show_default="all; 8k on CPUs")
    ] = None,
    output: Output = Path("prefill.tsv"),
    device: flags.Device = "auto",
    kernel: flags.Kernel = "auto",
    peers: Peers = True,
) -> None:
    """Time causal prefill on one GPU or one CPU rank."""
    from .prefill import Cpu, Gpu, measure

    names = [checks.choice("a case", name, PREFILL_CASES) for name in cases or []]
    check_writable(output)
    if world().size > 1:
        raise InvalidRequest("this times one rank: run it without mpirun")
    with Engine(device=device, kernel=kernel, cache_size=BLOCK_BYTES) as engine:
        setting, on_cpus = f"{_described(engine.stats())}; kernel {kernel}", engine.device == "cpu"
    rows = []
    for name in names or (["8k"] if on_cpus else PREFILL_CASES):
        err.print(f"timing {name}")
        rows += measure(name, PREFILL_CASES[name], Cpu() if on_cpus else Gpu(), kernel, peers)
        save(rows, setting, output)
    report(rows, setting, output)


@app.command()
@reporting_errors
def combine(
    output: Output = Path("combine.tsv"),
    ranks: Ranks = None,
    tokens: Annotated[int, typer.Option(min=PAGE_TOKENS, help=f"Per rank; a multiple of {PAGE_TOKENS}.")] = 4096,
    repeats: Annotated[int, typer.Option(min=1, help="Calls to take the median of.")] = 300,
    device: flags.Device = "auto",
    combine: flags.Combine = "auto",
    ranks_per_node: flags.RanksPerNode = None,
) -> None:
    """Time the tree against three all-reduces, Ring Attention and a ring of states."""
    if tokens % PAGE_TOKENS:
        raise InvalidRequest(f"--tokens must be a multiple of {PAGE_TOKENS}, not {tokens}")
    check_writable(output)
    with on_ranks(ranks) as comm:
        if comm.size == 1:
            raise InvalidRequest("one rank has nothing to combine: pass --ranks 4, or run this under mpirun")
        from .combine import measure

        engine_flags = {"device": device, "combine": combine, "ranks_per_node": ranks_per_node}
        rows, stats = measure(comm, tokens, repeats, engine_flags)
        if comm.rank == 0:
            report(rows, f"{_described(stats)}; {tokens} tokens per rank; combine {stats['combine']}", output)


@app.command()
@reporting_errors
def service(
    output: Output = Path("service.tsv"),
    tokens: Annotated[int, typer.Option(min=1, help="In each client's sequence.")] = 4096,
    clients: Annotated[int, typer.Option(min=1, help="Client processes that decode at once.")] = 32,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long those decode.")] = 3,
    device: flags.Device = "auto",
) -> None:
    """Time a decode step through a service of one rank, for one client and for many, and through Engine."""
    from .service import measure

    check_writable(output)
    rows, stats = measure(tokens, clients, seconds, device)
    report(rows, f"{_described(stats)}; {tokens} tokens", output)
    out.print(f"{clients} clients: {1e6 / rows[-1].microseconds:,.0f} steps per second in all")


@app.command()
@reporting_errors
def placement(
    output: Output = Path("placement.tsv"),
    tokens: Annotated[int, typer.Option(min=4096, help="A multiple of 4096.")] = 1 << 17,
    ranks: flags.Ranks = 1,
    cpu_ranks: Annotated[int, typer.Option(min=0, help="Also time with so many CPU ranks beside the GPU's.")] = 0,
    device: flags.Device = "auto",
) -> None:
    """Time head groups, reproducible sequences, and a cache that outgrows the GPUs."""
    from .placement import DISTINCT_TOKENS, measure

    if tokens % DISTINCT_TOKENS:
        raise InvalidRequest(f"--tokens must be a multiple of {DISTINCT_TOKENS}, not {tokens}")
    check_writable(output)
    rows, stats = measure(tokens, ranks, cpu_ranks, device)
    report(rows, f"{_described(stats)}; {tokens} tokens", output)


@app.command()
@reporting_errors
def storage(
    output: Output = Path("storage.tsv"),
    tokens: Annotated[list[int], typer.Option(min=1, help="May be repeated.")] = [1 << 17, 10 << 17],  # noqa: B006
    ranks: flags.Ranks = 2,
    directory: Annotated[Path, typer.Option(exists=True, file_okay=False, help="On the disk to time.")] = Path(),
    device: flags.Device = "auto",
) -> None:
    """Time upload, save and load, beside a plain socket and a plain file copy."""
    from .storage import measure

    check_writable(output)
    rows, stats = measure(tokens, ranks, device, directory)
    report(rows, _described(stats), output)


@app.command()
@reporting_errors
def soak(
    output: Output = Path("soak.tsv"),
    ranks: flags.Ranks = 4,
    clients: Annotated[int, typer.Option(min=1, help="Client processes.")] = 32,
    seconds: Annotated[float, typer.Option(min=1, help="How long those work.")] = 600,
    idle_seconds: Annotated[float, typer.Option(min=0.1, help="How long the service then idles.")] = 10,
    device: flags.Device = "auto",
) -> None:
    """Check every answer and watch memory while many clients come and go; then watch idle ranks."""
    from .soak import measure

    check_writable(output)
    rows, stats = measure(ranks, clients, seconds, idle_seconds, device)
    report(rows, _described(stats), output)


@app.command()
@reporting_errors
def model(
    output: Output = Path("model.tsv"),
    tokens: Annotated[list[int], typer.Option(min=1, help="Cached tokens. May be repeated.")] = [  # noqa: B006
        1 << 15,
        1 << 17,
        1 << 18,
    ],
    method: Annotated[
        list[str] | None, typer.Option(help=f"Of {', '.join(MODEL_METHODS)}. May be repeated.", show_default="all")
    ] = None,
    prefill: Annotated[bool, typer.Option(help="Else the cache is filled with random numbers.")] = True,
    cache_dtype: Annotated[str, typer.Option(help="For treedecode's cache.")] = "bfloat16",
    tiny: Annotated[bool, typer.Option(help="A model of two small layers, to try this out.")] = False,
    device: flags.Device = "auto",
) -> None:
    """Time a model of Llama-3.1-8B's shape, with random weights, beside stock transformers."""
    methods = [checks.choice("--method", name, MODEL_METHODS) for name in method or MODEL_METHODS]
    check_writable(output)
    if world().size > 1:
        raise InvalidRequest("this times one rank: run it without mpirun")
    from .model import measure

    with Engine(device=device, cache_size=BLOCK_BYTES) as engine:
        setting, device = f"{_described(engine.stats())}; {'tiny' if tiny else '8B'}; {cache_dtype}", engine.device
    rows = []
    for row in measure(sorted(tokens), methods, prefill, cache_dtype, tiny, device):
        err.print(f"timed {row.case} of {row.method}")
        rows.append(row)
        save(rows, setting, output)
    report(sorted(rows, key=lambda row: row.case), setting, output)


def _described(stats: dict[str, Any]) -> str:
    first = stats["ranks"][0]
    gpus = len({(rank["host"], rank["device"]) for rank in stats["ranks"]})
    hardware = f"each {first['description']}" if first["device"] == "cpu" else f"{gpus} x {first['description']}"
    return f"{len(stats['ranks'])} rank(s) on {stats['nodes']} node(s), {hardware}"
