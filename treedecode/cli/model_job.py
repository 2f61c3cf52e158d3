"""What the commands that run a model have in common: loading it, and stopping all ranks in good order on a signal."""

import abc
import signal
from collections.abc import Callable
from typing import Any

import torch
import typer

from ..api.store import Store
from ..engine.engine import Engine, rank_of
from ..errors import Error, SnapshotError
from ..transformers import Document, load
from ..transformers.loading import load_config, load_model, load_tokenizer
from ..transformers.ranks import Ranks
from .output import err
from .progress import PrefillProgress
from .supervision import INTERRUPTED, STOP_SIGNALS


class Interrupted(Exception):
    pass


class ModelJob(abc.ABC):
    """A constructor checks all that it can, because loading the weights is slow."""

    def __init__(self, source: str, revision: str | None, rope_scaling: Any, document: dict[str, Any]) -> None:
        self._source, self._hub, self._keywords = source, {"revision": revision} if revision else {}, document
        self._rope_scaling, self._config = rope_scaling, load_config(source, rope_scaling, **self._hub)
        self._tokenizer = load_tokenizer(source, **self._hub)
        self._signalled = self._is_prefilling = False
        self._write_failure = ""

    def load_whole(self, dtype: str, device: str) -> None:
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self._model = load_model(self._source, self._config, device, dtype=dtype, **self._hub)

    def load_share(self, engine: Engine, dtype: str, weights: str) -> None:
        if engine.device == "cpu":
            torch.set_num_threads(rank_of(engine).backend.threads)
        self._model = load(
            self._source, engine, dtype=dtype, weights=weights, rope_scaling=self._rope_scaling, **self._hub
        )

    @abc.abstractmethod
    def _work(self, document: Document) -> None: ...

    def _resumable_part(self) -> str | None:
        return "the prefill" if self._keywords.get("name") else None

    def run(self, store: Store, on_ready: Callable[[], None]) -> None:
        """`on_ready` is called once a signal would stop all ranks in good order."""
        self._ranks = Ranks(store)
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        try:
            self._stop_if_asked()  # This also waits until every rank has its handlers.
            on_ready()
            with Document(self._model, store, tokenizer=self._tokenizer, **self._keywords) as document:
                self._work(document)
        except Interrupted:
            store.close()  # All ranks were interrupted together, so they can store the document together.
            if self._is_prefilling and (failure := document._storing_failure()):  # A requeued job would get no further.
                raise SnapshotError(f"interrupted, and the prefill so far could not be stored: {failure}") from None
            part = self._resumable_part()
            self._report("interrupted" + (f"; the same command resumes {part}" if part else ""))
            raise typer.Exit(INTERRUPTED) from None
        except Error:
            store.close()
            raise

    def _on_signal(self, number: int, _: Any) -> None:
        if self._signalled and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signalled = True

    def _write_on_rank_0(self, write: Callable[[], object]) -> None:
        """The other ranks learn of a failure in `_stop_if_asked`."""
        try:
            if self._ranks.rank == 0 and not self._write_failure:
                write()
        except Error as error:
            self._write_failure = str(error)

    def _stop_if_asked(self) -> None:
        signals, failures = zip(*self._ranks.gather([self._signalled, self._write_failure]), strict=True)
        if failures[0]:
            raise SnapshotError(failures[0])
        if any(signals):
            raise Interrupted

    def _report(self, line: str) -> None:
        if self._ranks.rank == 0:
            err.print(line, soft_wrap=True)

    def _progress(self, what: str = "prompt") -> Callable[[int, int], None]:
        show = PrefillProgress(self._ranks.rank == 0, what)

        def progress(cached: int, total: int) -> None:
            show(cached, total)
            self._is_prefilling = cached < total
            self._stop_if_asked()

        return progress
