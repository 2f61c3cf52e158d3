"""Opens the store for a command that runs a model, and runs its job there. The ranks of `--ranks` start here."""

import contextlib
import gc
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Exit

from .. import checks
from ..comm.world import world
from ..engine.engine import Engine
from ..errors import Unavailable
from ..service.client import connect
from ..service.launcher import SHARED_CORES_ENV
from ..settings import CACHE_DTYPES, MODEL_DTYPES
from .flags import layout_of
from .handover import hand_over, take_over
from .output import escape_what_cannot_be_encoded
from .ranks import ending_all_ranks, failing_on_every_rank

if TYPE_CHECKING:
    from .model_job import ModelJob


@dataclass(frozen=True)
class Request:
    """The command's checked flags, grouped by what takes them as keywords."""

    kind: str
    job: dict[str, Any]
    engine: dict[str, Any]
    dtype: str
    weights: str


def check_installed(*packages: str, extra: str = "transformers") -> None:
    for package in packages:
        if not importlib.util.find_spec(package):
            raise Unavailable(f"this needs {package}: pip install 'treedecode[{extra}]'")


def checked_layout(dtype: str, cache_dtype: str | None, weights: str | None) -> str:
    checks.choice("--dtype", dtype, ("auto", *MODEL_DTYPES))
    checks.choice("--cache-dtype", cache_dtype or "float32", CACHE_DTYPES)
    return layout_of(weights)


def run_with_service(request: Request, endpoint: str | None) -> None:
    check_installed("torch", "transformers")
    _log_to_stderr(0)
    with connect(endpoint) as client:
        os.environ.update(SHARED_CORES_ENV | dict(os.environ))  # OpenMP reads this when torch is imported.
        job = _new_job(request)
        job.load_whole(request.dtype, request.engine["device"])
        job.run(client, lambda: None)


def run_on(ranks: int | None, request: Request) -> None:
    """Without `ranks`, it runs in this process, which may be one of mpirun's."""
    check_installed("torch", "transformers")
    if ranks and ranks > 1:
        raise Exit(hand_over(ranks, __name__, vars(request), saves=bool(request.job["document"].get("name"))))
    _run_in_engine(request, lambda: None)


def _run_in_engine(request: Request, on_ready: Callable[[], None]) -> None:
    _log_to_stderr(world().rank)
    with Engine(**request.engine) as engine:
        job = _new_job(request)
        job.load_share(engine, request.dtype, request.weights)
        job.run(engine, on_ready)


def _new_job(request: Request) -> "ModelJob":
    with _without_garbage_collection():
        from .generate_job import BatchJob, StreamingJob, TextJob
        from .score_job import ScoreJob

    kinds: dict[str, Any] = {"store": TextJob, "stream": StreamingJob, "batch": BatchJob, "score": ScoreJob}
    with failing_on_every_rank():
        return kinds[request.kind](**request.job)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Garbage collections during the import of torch and transformers would take a quarter of the start-up time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _log_to_stderr(rank: int) -> None:
    log = logging.getLogger("treedecode")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.ERROR if rank else logging.INFO)


def _run_handed_over(fields: dict[str, Any], on_ready: Callable[[], None]) -> None:
    escape_what_cannot_be_encoded()
    with ending_all_ranks():
        _run_in_engine(Request(**fields), on_ready)


if __name__ == "__main__":
    take_over(Path(sys.argv[1]), _run_handed_over)
