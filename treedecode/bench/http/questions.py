"""`bench questions`: several clients ask about one document, here and through `transformers serve`."""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openai

from ...service import launcher
from ...transformers.loading import load_tokenizer
from ..harness import OURS, Row
from .servers import our_flags, running

WORDS = "the river ran past an old mill where nobody had worked since winter and birds now nested under its roof"
ANSWER_TOKENS = 32
PEER = "transformers serve"


@dataclass
class Questions:
    model: str
    tokens: int
    clients: int
    requests: int
    device: str
    dtype: str

    def measure(self, peers: bool) -> Iterator[Row]:
        """Every server starts with an empty cache, so its first prefill of the document counts."""
        tokenizer, words = load_tokenizer(self.model), np.random.default_rng(0).choice(WORDS.split(), self.tokens)
        document = tokenizer.decode(tokenizer.encode(" ".join(words), add_special_tokens=False)[: self.tokens])
        servers: dict[str, Callable[[int, Path], list[str]]] = {OURS: self._ours}
        if peers:
            servers |= {PEER: self._peer, f"{PEER}, continuous batching": self._batching_peer}
        ours: list[str | None] = []
        for method, command_for in servers.items():
            with running(command_for) as client, ThreadPoolExecutor(self.clients) as pool:
                self._ask(client, "", 0)
                start = time.perf_counter()
                answers = list(pool.map(functools.partial(self._ask, client, document), range(self.requests)))
                seconds = time.perf_counter() - start
            ours = ours or answers
            equal = sum(answer == own for answer, own in zip(answers, ours, strict=True))
            note = f"{self.requests / seconds:.3g} requests a second; {equal} of {self.requests} answers equal ours"
            yield Row(f"{self.clients} clients at {self.tokens}", method, 1e6 * seconds / self.requests, note=note)

    def _ask(self, client: openai.OpenAI, document: str, number: int) -> str | None:
        text = f"{document}\n\nQuestion {number}: what does word {number + 1} say about the mill? Explain at length."
        answer = client.chat.completions.create(
            model=self.model, messages=[{"role": "user", "content": text}], max_tokens=ANSWER_TOKENS, temperature=0
        )
        return answer.choices[0].message.content

    @property
    def _flags(self) -> tuple[str, str]:
        return f"--device={self.device}", f"--dtype={self.dtype}"

    def _ours(self, port: int, folder: Path) -> list[str]:
        return launcher.mpirun(
            1, "-m", "treedecode.serve", *our_flags(port, folder), f"--model={self.model}", *self._flags
        )

    def _peer(self, port: int, _: Path) -> list[str]:
        program = sys.executable, "-m", "transformers.cli.transformers", "serve"
        return [*program, *self._flags, "--host=127.0.0.1", f"--port={port}", self.model]

    def _batching_peer(self, port: int, folder: Path) -> list[str]:
        return [*self._peer(port, folder), "--continuous-batching"]
