"""`bench serve`: how fast streams flow from a model server, and how long their first tokens take."""

import contextlib
import itertools
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import openai
import torch

from ... import Error
from ...comm.world import load_mpi
from ...service import launcher
from ..harness import OURS, Row
from ..serving import shapes
from ..serving.model import ModelBenchmark
from ..serving.model_peers import Peers, release_memory
from .servers import our_flags, running

ONE_STREAM, DOCUMENT = 1 << 15, 1 << 17  # These count a prompt's tokens.
BATCH_SHARE = 8  # The prompts of a batch are so many times shorter than that of one stream.
BATCH, BYSTANDERS, QUESTION_TOKENS, ANSWER_TOKENS = 32, 8, 32, 128
TINY_SHARE, TINY_ANSWER_TOKENS = 256, 8
SAMPLING: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 0.8},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
}


def measure(shape: str, device: str) -> Iterator[Row]:
    """The peers come first, since the server then takes the device's memory."""
    one, document = (n // (TINY_SHARE if shape == "tiny" else 1) for n in (ONE_STREAM, DOCUMENT))
    in_process = ModelBenchmark(shape, [one], False, "bfloat16", device).on_one_rank(["engine"], load_mpi().COMM_SELF)
    yield from (Row(_alone(one), "Document", row.microseconds) for row in list(in_process) if row.method == OURS)
    if device != "cpu":
        with torch.no_grad():
            (lean,) = Peers(shapes.whole_model(shape, device), np.empty(0), [one // BATCH_SHARE]).lean(BATCH)
        yield lean._replace(case=_together(one))
    release_memory()
    yield from under_load(launcher.mpirun(1), shape, [one, document], "replicated", device)


def under_load(python: list[str], shape: str, lengths: list[int], weights: str, device: str) -> Iterator[Row]:
    """`python` starts the server's ranks, the first of them on this machine. `lengths` are in rising order."""
    one, flags = lengths[0], (f"--model={shape}", f"--weights={weights}", f"--device={device}")
    program = *python, "-m", f"{__package__}.random_server"
    with running(lambda port, folder: [*program, *our_flags(port, folder), *flags]) as client:
        streams = Streams(client, shape)
        yield Row(_alone(one), OURS, streams.step_microseconds([streams.text(one)], SAMPLING["greedy"]))
        prompts = [streams.text(one // BATCH_SHARE) for _ in range(BATCH)]
        for name, sampling in SAMPLING.items():
            method = OURS if name == "greedy" else f"{OURS}, with {name}"
            yield Row(_together(one), method, streams.step_microseconds(prompts, sampling))
        yield from streams.long_prefills(lengths[-1])


def _alone(tokens: int) -> str:
    return f"one stream at {tokens}"


def _together(tokens: int) -> str:
    return f"{BATCH} streams at {tokens // BATCH_SHARE}"


class Streams:
    def __init__(self, client: openai.OpenAI, model: str) -> None:
        self._client, self._model, self._rng = client, model, np.random.default_rng(0)
        self._timed = TINY_ANSWER_TOKENS if model == "tiny" else ANSWER_TOKENS
        self._most_tokens: int = getattr(client.models.list().data[0], "max_model_len", 0)

    def text(self, tokens: int) -> list[int]:
        return self._rng.integers(1000, size=tokens).tolist()

    def arrivals(self, prompt: list[int], count: int, sampling: dict[str, float]) -> Iterator[float]:
        """Yields the time of each token. The chunks are not parsed, which would make the client the slowest part."""
        request: Any = self._client.completions.with_streaming_response.create(
            model=self._model, prompt=prompt, max_tokens=count, stream=True, extra_body=sampling | {"ignore_eos": True}
        )
        with request as response:
            for line in response.iter_lines():
                if line.startswith('data: {"error"'):
                    raise Error(f"a stream has failed: {line}")
                if line.startswith("data: {"):
                    yield time.perf_counter()

    def _first_token_microseconds(self, prompt: list[int]) -> float:
        start = time.perf_counter()
        (arrival,) = self.arrivals(prompt, 1, SAMPLING["greedy"])
        return 1e6 * (arrival - start)

    @contextlib.contextmanager
    def _flowing(self, prompts: list[list[int]], sampling: dict[str, float]) -> Iterator[list[list[float]]]:
        """Within the block, every prompt is being answered. Each list grows by the times of one stream's tokens."""
        arrivals: list[list[float]] = [[] for _ in prompts]
        has_ended = threading.Event()

        def read(prompt: list[int], times: list[float]) -> None:
            for arrival in self.arrivals(prompt, self._most_tokens - len(prompt), sampling):
                times.append(arrival)
                if has_ended.is_set():
                    return
            raise Error("a stream has used up the cache before its measurement ended")

        with ThreadPoolExecutor(len(prompts)) as pool:
            self._readers: list[Future[None]] = [
                pool.submit(read, *each) for each in zip(prompts, arrivals, strict=True)
            ]
            try:
                self._wait_for(arrivals, self._timed // 4)
                yield arrivals
            finally:
                has_ended.set()

    def _wait_for(self, arrivals: list[list[float]], tokens: int) -> None:
        """Returns when every stream has had so many more tokens."""
        wanted = [len(times) + tokens for times in arrivals]
        while any(len(times) < count for times, count in zip(arrivals, wanted, strict=True)):
            time.sleep(0.01)
            for reader in filter(Future.done, self._readers):
                reader.result()

    def step_microseconds(self, prompts: list[list[int]], sampling: dict[str, float]) -> float:
        for prompt in prompts:  # Otherwise the first answers would grow long while the last prompts are prefilled.
            self._first_token_microseconds(prompt)
        with self._flowing(prompts, sampling) as arrivals:
            self._wait_for(arrivals, self._timed + 1)
            last = [times[-self._timed - 1 :] for times in arrivals]
        return 1e6 * statistics.median(times[-1] - times[0] for times in last) / self._timed

    def long_prefills(self, tokens: int) -> Iterator[Row]:
        case, document = f"first token at {tokens}", self.text(tokens)
        yield Row(case, OURS, self._first_token_microseconds(document + self.text(QUESTION_TOKENS)))
        again = [self._first_token_microseconds(document + self.text(QUESTION_TOKENS)) for _ in range(3)]
        yield Row(case, f"{OURS}, with the document cached", statistics.median(again))
        for count, method in ((1, OURS), (BATCH, f"{OURS}, {BATCH} streams")):
            prompts = [document + self.text(QUESTION_TOKENS) for _ in range(count)]
            yield Row(
                f"a step on one document of {tokens}", method, self.step_microseconds(prompts, SAMPLING["greedy"])
            )
        with self._flowing([self.text(QUESTION_TOKENS) for _ in range(BYSTANDERS)], SAMPLING["greedy"]) as arrivals:
            start, shared = time.perf_counter(), self._first_token_microseconds(self.text(tokens + QUESTION_TOKENS))
            self._wait_for(arrivals, 1)
        yield Row(case, f"{OURS}, beside {BYSTANDERS} streams", shared)
        gaps = [b - a for times in arrivals for a, b in itertools.pairwise(times) if b > start]
        yield Row("the longest gap in those streams", OURS, 1e6 * max(gaps))
