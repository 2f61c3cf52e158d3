"""The work of `treedecode score`: it scores a text, and writes the results."""

import contextlib
import sys
from typing import Any

import numpy as np

from ..errors import InvalidRequest, SnapshotError
from ..questions.answer_file import STANDARD_OUTPUT, json_line
from ..questions.question import LOWEST_LOGPROB
from ..transformers import Document
from ..transformers.chat import encode_plain
from ..transformers.position_limit import check_position_limit
from ..transformers.reply import Detokenizer
from .loss_plot import draw_loss, loss_by_position, loss_lines
from .model_job import ModelJob


class ScoreJob(ModelJob):
    def __init__(self, text: str, output: str | None, plot: str | None, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._output, self._plot = output, plot
        self._tokens = np.array(encode_plain(self._tokenizer, [{"content": text}]), np.int32)
        if len(self._tokens) < 2:
            raise InvalidRequest("the text has only one token, and the first has no context to be scored by")
        check_position_limit(self._config, len(self._tokens), 0, self._keywords["max_model_len"])

    def _work(self, document: Document) -> None:
        scores = document.score(self._tokens, progress=self._progress("text")).cpu().numpy()
        self._write_on_rank_0(lambda: self._write(scores))
        self._stop_if_asked()

    def _write(self, scores: np.ndarray) -> None:
        loss, spans = -scores.mean(dtype=np.float64), loss_by_position(-scores)
        lines = [*loss_lines(spans), f"{len(scores):,} tokens scored: loss {loss:.6f}, perplexity {np.exp(loss):.4f}"]
        print(*lines, sep="\n", file=sys.stderr if self._output == STANDARD_OUTPUT else sys.stdout, flush=True)
        try:
            if self._output:
                self._write_rows(self._output, scores)
            if self._plot:
                draw_loss(spans, self._source, self._plot)
        except OSError as error:
            raise SnapshotError(f"cannot write {error.filename or self._output!r}: {error.strerror}") from error

    def _write_rows(self, path: str, scores: np.ndarray) -> None:
        """The first token has no log-probability. A character that takes several tokens stands with the last."""
        text = Detokenizer(self._tokenizer)
        with contextlib.nullcontext(sys.stdout.buffer) if path == STANDARD_OUTPUT else open(path, "wb") as file:
            for position, token in enumerate(map(int, self._tokens)):
                logprob = max(round(float(scores[position - 1]), 6), LOWEST_LOGPROB) if position else None
                file.write(json_line({"position": position, "id": token, "text": text.add(token), "logprob": logprob}))
            file.flush()
