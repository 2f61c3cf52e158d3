"""Reads the files of `generate`, `chat` and `score`, and gives all ranks the same content."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ..comm.world import launched_ranks, world
from ..errors import InvalidRequest
from ..questions.question import Source
from ..questions.text_files import STANDARD_INPUT, read_context
from ..snapshot import library
from .ranks import failing_on_every_rank

Content = TypeVar("Content")


def read_on_rank_0(read: Callable[[], Content]) -> Content:
    """Only rank 0 reads, because a launcher gives its standard input to that rank alone."""
    content: Any = None
    with failing_on_every_rank():
        if launched_ranks() == 1 or world().rank == 0:
            content = read()
    return content if launched_ranks() == 1 else world().bcast(content)


def read_document(paths: list[Path], encoding: str | None) -> str:
    return read_on_rank_0(lambda: read_context(paths, encoding))


def context_paths(context: list[Path] | None, more: list[Path] | None, *others: Path | None) -> list[Path]:
    """`more` are the arguments after `--context FILE`, as a shell's wildcard gives them."""
    if more and len(context or ()) != 1:  # The parser does not tell in which order the files were typed.
        raise InvalidRequest(f"{str(more[0])!r} has no flag: give all files after one --context, or each after its own")
    paths = [*(context or ()), *(more or ())]
    if [str(path) for path in (*paths, *others)].count(STANDARD_INPUT) > 1:
        raise InvalidRequest("only one file can be -, the standard input")
    return paths


def stored_settings(state_dir: Path, name: str, needs_text: bool) -> dict[str, Any]:
    """Returns what a stored document says of the flags that made it."""
    if not (stored := library.find(state_dir, name) if state_dir.is_dir() else None):
        if needs_text:
            raise InvalidRequest(
                f"{state_dir} has no document {name!r}: give its --context, or see `treedecode documents list`"
            )
        return {}
    made_by = stored.document["model"]
    settings = {"model": made_by["source"], "dtype": made_by["dtype"], "cache_dtype": stored.entry.geometry.dtype}
    if content := stored.text_file():
        return settings | vars(Source.decode(content))
    if needs_text:
        raise InvalidRequest(f"the document {name!r} was stored without its text: give that once with --context")
    return settings
