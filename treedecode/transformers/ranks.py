"""Keeps an `Engine`'s ranks in agreement while each runs its own copy of the model. A client counts as one rank."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from ..api.store import Store
from ..engine.engine import Engine, rank_of
from ..errors import InvalidRequest


class Ranks:
    def __init__(self, store: Store) -> None:
        self._topology = rank_of(store).topology if isinstance(store, Engine) else None
        self.rank, self.size = (self._topology.rank, self._topology.size) if self._topology else (0, 1)

    def gather(self, value: Any) -> list[Any]:
        return self._topology.gather(value) if self._topology and self.size > 1 else [value]

    def broadcast(self, value: Any) -> Any:
        """Returns rank 0's value on every rank."""
        return self.gather(None if self.rank else value)[0]

    def first_problem(self, problem: str | None) -> str | None:
        """Returns the first problem that any rank has, so that all ranks take the same path."""
        return next(filter(None, self.gather(problem)), None)

    def check_same(self, tokens: np.ndarray) -> None:
        if self.size > 1 and len(set(self.gather(xxhash.xxh3_64_intdigest(tokens.tobytes())))) > 1:
            raise InvalidRequest("the ranks were given different tokens: an Engine's ranks must all pass the same")

    def broadcast_tensor(self, tensor: Any) -> Any:
        """Returns rank 0's tensor. While all ranks have the same one, only a checksum is sent."""
        flat = tensor.contiguous().view(-1).view(torch.uint8)
        words = flat.view(torch.int16).long()
        checksum = (words * torch.arange(1, len(words) + 1, device=words.device)).sum().item()
        if len(set(self.gather(checksum))) == 1:
            return tensor
        data = bytearray(self.broadcast(flat.cpu().numpy().tobytes()))
        return torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).to(tensor.device)

    @contextlib.contextmanager
    def shared_random_state(self, device: Any) -> Iterator[None]:
        """All ranks draw rank 0's random numbers, and the others get their own generators back afterwards."""
        on_gpu = device.type == "cuda"
        with torch.random.fork_rng([device] if on_gpu else [], enabled=self.rank > 0):
            if self.size > 1:
                generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
                state = bytearray(self.broadcast(generator.get_state().numpy().tobytes()))
                generator.set_state(torch.frombuffer(state, dtype=torch.uint8))
            yield
