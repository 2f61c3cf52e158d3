"""The model server of `bench token`. It caches random keys in place of a prefill, and profiles the end of an answer."""

import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile, record_function

from ...kernels.cpu import SIGNATURES, library
from ...transformers.batching.messages import Event, Generate, Order, Token
from ..serving.model import append_random_tokens
from .random_server import RandomModelServer, serve

WARM_UP_STEPS, TIMED_STEPS, PROFILED_STEPS = 4, 32, 8
ANSWER_TOKENS = WARM_UP_STEPS + TIMED_STEPS + PROFILED_STEPS + 4  # The last steps do not run ahead.
PROFILE_FILE = "profile.json"  # It lies beside the endpoint file.


class ProfiledServer(RandomModelServer):
    """It answers one request at a time. Rank 0 saves when it sent each token, and the kernels that it ran."""

    def start(self) -> None:
        super().start()
        self._scheduler.take = functools.partial(self._take, self._scheduler.take)  # type: ignore[method-assign]
        self._sent_at: list[float] = []
        self._profile: Any = None

    def _take(self, take: Callable[[list[Order]], None], orders: list[Order]) -> None:
        for order in orders:
            if isinstance(order, Generate):
                self._scheduler.free()
                tokens, seq = np.frombuffer(order.prompt, np.int32)[:-1], self._runner.cache.new_sequence()
                append_random_tokens(seq, len(tokens), self._engine.device)
                self._memory.index.add(order.salt, tokens, seq)
                seq.free()
                self._sent_at = []
        take(orders)

    def _report(self, events: list[Event]) -> None:
        self._sent_at += [time.perf_counter() for event in events if isinstance(event, Token)]
        super()._report(events)

    def step(self) -> bool:
        before, first = len(self._sent_at), WARM_UP_STEPS + TIMED_STEPS + 1
        has_worked = super().step()
        if before < first == len(self._sent_at):
            self._profile = KernelProfile(self._engine.device)
        elif before < first + PROFILED_STEPS == len(self._sent_at):
            found = {"sent_at": self._sent_at, "kernels": self._profile.stop()}
            Path(str(self._settings.endpoint_file)).with_name(PROFILE_FILE).write_text(json.dumps(found))
        return has_worked


class KernelProfile:
    """On a GPU it records the kernels. On a CPU it records torch's operations, and the calls of our C library."""

    def __init__(self, device: str) -> None:
        self._on_gpu = device != "cpu"
        self._functions = {name: getattr(library(), name) for name in SIGNATURES if not self._on_gpu}
        for name, function in self._functions.items():
            setattr(library(), name, record_function(name)(function))
        if self._on_gpu:
            torch.cuda.synchronize()
        self._profiler = profile(activities=[ProfilerActivity.CUDA if self._on_gpu else ProfilerActivity.CPU])
        self._profiler.start()

    def stop(self) -> list[tuple[str, float, float]]:
        """Returns each kernel's name, and the microseconds at which it began and ended."""
        if self._on_gpu:
            torch.cuda.synchronize()
        self._profiler.stop()
        for name, function in self._functions.items():
            setattr(library(), name, function)
        device = torch.autograd.DeviceType.CUDA if self._on_gpu else torch.autograd.DeviceType.CPU
        events = [event for event in self._profiler.events() if event.device_type == device]
        return [(event.name, event.time_range.start, event.time_range.end) for event in events]


if __name__ == "__main__":
    serve(ProfiledServer)
