"""`treedecode generate` reads its flags and files and chooses a store here. generate_job.py runs the model."""

import contextlib
import gc
import importlib.util
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from .. import checks
from ..api.geometry import CACHE_DTYPES
from ..api.store import Store
from ..combine.world import launched_ranks, world
from ..engine.engine import Engine
from ..errors import Error, InvalidRequest, Unavailable
from ..kernels.abi import BLOCK_BYTES
from ..service.client import connect
from ..service.launcher import SHARING_CORES
from ..service.spawn import spawn
from ..settings import Settings, default_endpoint
from . import flags
from .ranks import ending_all_ranks

MODEL_DTYPES = ("auto", "float32", "float16", "bfloat16")


def generate(
    model: Annotated[str, Option(help="A name on the Hugging Face hub, or a directory.")],
    context: Annotated[list[Path], Option(help="The document, as UTF-8 text. Several files are joined in order.")],
    prompt: Annotated[list[str], Option(help="A question about it. May be repeated; each is asked on its own.")],
    max_new_tokens: Annotated[int, Option(min=1, help="For each answer.")] = 256,
    max_model_len: Annotated[
        int | None, Option(min=1, help="The most tokens of prompt and answer.", show_default="the model's limit")
    ] = None,
    temperature: Annotated[float | None, Option(help="Above 0 samples.", show_default="greedy")] = None,
    top_k: Annotated[int | None, Option(help="Sample among so many tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample among the tokens that hold this much probability.")] = None,
    seed: Annotated[int | None, Option(help="For sampling.")] = None,
    dtype: Annotated[str, Option(help="Of the weights: float32, float16, bfloat16, or auto for as saved.")] = "auto",
    cache_dtype: Annotated[
        str | None, Option(help="Also the lossy int8 and float8_e4m3.", show_default="that of the weights")
    ] = None,
    name: Annotated[str | None, Option(help="Keep the document's cache, in the service or --state-dir.")] = None,
    verify: Annotated[bool, Option("--verify", help="Compare with the stock model and with float64.")] = False,
    chunk_tokens: Annotated[int, Option(min=1, help="Tokens per call of the model in the prefill.")] = 4096,
    endpoint: flags.Endpoint = None,
    ranks: Annotated[int | None, Option(min=1, help="Start a service of so many ranks on this machine.")] = None,
    device: flags.Device = "auto",
    cache_size: flags.CacheSize = None,
    state_dir: flags.StateDir = None,
) -> None:
    """Answer questions about a long document with a Hugging Face model.

    The cache goes to a service of --ranks, to the ranks of mpirun, to a running service, or else into this process.
    """
    for question in prompt:
        if any("\ud800" <= character <= "\udfff" for character in question):
            raise InvalidRequest(f"the prompt {checks.shown(question)} is not UTF-8")
    checks.choice("--dtype", dtype, MODEL_DTYPES)
    checks.choice("--cache-dtype", cache_dtype or "float32", CACHE_DTYPES)
    store_flags: dict[str, Any] = {"device": device, "cache_size": cache_size, "state_dir": state_dir}
    with ending_all_ranks(), contextlib.ExitStack() as stack:
        document = _read_document(context)
        open_store, model_device = _choose_store(stack, endpoint, ranks, store_flags, name)
        if not model_device:
            os.environ.update(SHARING_CORES | dict(os.environ))  # This must precede torch's threads.
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise Unavailable("generate needs torch and transformers: pip install 'treedecode[transformers]'")
        with _without_garbage_collection():
            from .generate_job import GenerateJob

        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        with _failing_on_every_rank():
            job = GenerateJob(model, document, prompt, max_new_tokens, sampling, verify, max_model_len)
            job.load(dtype, model_device or device)
        job.run(open_store(), name=name, cache_dtype=cache_dtype, chunk_tokens=chunk_tokens)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Looking for garbage among torch's and transformers' objects would take a quarter of the time to start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def _failing_on_every_rank() -> Iterator[None]:
    """Refuses on all ranks what one refuses. The wait has no deadline, since another rank may be downloading."""
    problem = None
    try:
        yield
    except Error as error:
        if launched_ranks() == 1:
            raise
        problem = str(error)
    if launched_ranks() > 1 and (problem := next(filter(None, world().allgather(problem)), None)):
        raise InvalidRequest(problem)


def _read_document(paths: list[Path]) -> str:
    """Only rank 0 reads, because a launcher gives its standard input to that rank alone."""
    text, alone = "", launched_ranks() == 1
    with _failing_on_every_rank():
        if alone or world().rank == 0:
            text = "\n\n".join(map(_read, paths))
    return text if alone else world().bcast(text)


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidRequest(f"cannot read the context {str(path)!r}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"the context {str(path)!r} is not UTF-8 ({error.reason}): save it as UTF-8") from error
    if "\0" in text:
        raise InvalidRequest(f"the context {str(path)!r} is not UTF-8 text, as it has NUL bytes: save it as UTF-8")
    if not text.strip():
        raise InvalidRequest(f"the context {str(path)!r} is empty")
    return text


def _choose_store(
    stack: contextlib.ExitStack, endpoint: str | None, ranks: int | None, given: dict[str, Any], name: str | None
) -> tuple[Callable[[], Store], str | None]:
    """Returns a function that opens the store and, for an engine, the device that the weights belong on.

    The store opens later, since its default size depends on the memory that the weights leave.
    """
    Settings.parse(given)
    if name is not None:
        checks.name(name)
    if sum((endpoint is not None, ranks is not None, launched_ranks() > 1)) > 1:
        raise InvalidRequest("--endpoint, --ranks and mpirun each choose where the cache goes: use one of them")
    wants_own = given["cache_size"] or given["state_dir"]
    is_running = "TREEDECODE_ENDPOINT" in os.environ or Path(default_endpoint()).exists()
    if endpoint is not None or (is_running and not (ranks or wants_own) and launched_ranks() == 1):
        if wants_own:
            raise InvalidRequest("a running service has its own --cache-size and --state-dir: drop them, or --endpoint")
        _log_to_stderr(0)
        client = stack.enter_context(connect(endpoint))
        return lambda: client, None
    if (name is None) != (given["state_dir"] is None):
        raise InvalidRequest(
            "without a running service, --name and --state-dir keep the cache only together: give both"
        )
    given = given | {"restore": name is not None}
    if ranks:
        _log_to_stderr(0)
        return lambda: stack.enter_context(spawn(ranks, **given)), None
    with Engine(device=given["device"], cache_size=BLOCK_BYTES) as probe:
        device = probe.device
    _log_to_stderr(world().rank)
    return lambda: stack.enter_context(Engine(**given)), device


def _log_to_stderr(rank: int) -> None:
    log = logging.getLogger("treedecode")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.ERROR if rank else logging.INFO)
