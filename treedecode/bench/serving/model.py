"""`bench model`: a whole model's prefill and time per token, on one rank and with its weights cut over several."""

import functools
import itertools
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ... import Engine, Error, Sequence, Store, spawn
from ...cache import footprint
from ...engine.resources import usable_cores
from ...planning.shape import from_config, geometry_of
from ...transformers import Document, forward, verify
from ..harness import OURS, Row, backend_of, median_microseconds
from ..harness.arrays import read_all
from . import shapes
from .model_peers import ANSWER_TOKENS, STEPS, WARM_UP_TOKENS, Peers, release_memory

FILL_TOKENS, STATE_COPIES = 1 << 16, 10


def read_speed(device: str) -> float:
    """Returns the bytes that a plain read of the device's memory takes in a microsecond."""
    data = torch.ones(1 << (28 if device == "cpu" else 31), device=device)  # It exceeds every processor's cache.
    speed = data.nbytes / median_microseconds(functools.partial(read_all, data), 5)
    del data
    release_memory()
    return speed


def append_random_tokens(seq: Sequence, count: int, device: Any) -> None:
    torch.manual_seed(0)
    for start in range(0, count, FILL_TOKENS):
        shape: Any = 2, min(FILL_TOKENS, count - start), seq.kv_heads, seq.head_dim
        k, v = torch.randn(shape, dtype=torch.bfloat16, device=device)
        for layer in range(seq.layers):
            seq.append(k, None if seq.values_in_keys else v, layer)


@dataclass
class ModelBenchmark:
    shape: str
    lengths: list[int]
    prefill: bool
    cache_dtype: str
    device: str
    share: int = 1

    def __post_init__(self) -> None:
        self._tokens = np.random.default_rng(0).integers(0, 1000, self.lengths[-1], np.int32)
        self._sizes = from_config(shapes.config_of(self.shape))

    def on_one_rank(self, methods: list[str], comm: Any) -> Iterator[Row]:
        torch.set_num_threads(usable_cores())  # Under mpirun torch would take one, and slow the floor and the peers.
        whole = self.share == 1
        model = (
            shapes.whole_model(self.shape, self.device)
            if whole
            else shapes.lone_share(self.shape, self.device, self.share)
        )
        peers, size = Peers(model, self._tokens, self.lengths), self._cache_size(self.share)

        def engine() -> Iterator[Row]:
            with Engine(comm, device=self.device, cache_size=size) as store:
                yield from self._ours(model, store, OURS, self.prefill)

        def client() -> Iterator[Row]:
            with spawn(1, device=self.device, cache_size=size) as store:
                yield from self._ours(model, store, "treedecode through Client", prefill=False)

        def llama_cpp() -> Iterator[Row]:
            from .llama_cpp import rows

            return rows(model, self.lengths, usable_cores(), self.prefill)

        runs = {"engine": engine, "client": client, "lean": peers.lean, "static": peers.static, "llama.cpp": llama_cpp}
        with torch.no_grad():
            yield from self._memory_floor(model)
            for method in methods:
                yield from peers.dynamic(self.prefill) if method == "dynamic" else runs[method]()
                release_memory()

    def on_several_ranks(self, world: Any, weights: str, ranks_per_node: int | None) -> Iterator[Row]:
        """Doubles the ranks up to all of them. The others sleep meanwhile."""
        from ...comm.topology import sleep_until_all_arrive

        for count in sorted({min(1 << power, world.size) for power in range(1, world.size.bit_length() + 1)}):
            release_memory()
            sleep_until_all_arrive(world)
            comm = world.Split(world.rank < count)
            if world.rank < count:
                flags = {"device": self.device.partition(":")[0], "ranks_per_node": ranks_per_node}
                with Engine(comm, cache_size=self._cache_size(count), **flags) as engine:
                    name = f"{OURS}, {count} ranks on {engine.stats()['nodes']} node(s), weights {weights}"
                    yield from self._ours(shapes.cut_over(engine, self.shape, weights), engine, name, self.prefill)
            comm.Free()

    def cache_bytes(self, tokens: int, ranks: int) -> int:
        return footprint.bytes_per_rank(geometry_of(self._sizes, self.cache_dtype), 1, tokens, 0) // ranks

    def _cache_size(self, ranks: int) -> int:
        tokens = max(self.lengths[-1], 2 * WARM_UP_TOKENS) + 8 * ranks * ANSWER_TOKENS
        return self.cache_bytes(tokens, ranks) + STATE_COPIES * 4 * self._sizes.state_numbers // ranks

    def _memory_floor(self, model: Any) -> Iterator[Row]:
        """Calculates how long a plain read of the weights and the cache would take."""
        speed = read_speed(self.device)
        for length in self.lengths:
            state = 2 * 4 * self._sizes.state_numbers  # It is read and written.
            time_needed = (shapes.bytes_read(model) + self.cache_bytes(length, self.share) + state) / speed
            yield Row(f"token-{length}", "memory floor", time_needed, note=f"calculated from {speed / 1e3:.0f} GB/s")

    def _ours(self, model: Any, store: Store, method: str, prefill: bool) -> Iterator[Row]:
        if isinstance(store, Engine) and store.device == "cpu":
            torch.set_num_threads(backend_of(store).threads)
        with Document(model, store, cache_dtype=self.cache_dtype) as document:
            prefill_seconds = 0.0
            if prefill:
                document.generate(self._tokens[: 2 * WARM_UP_TOKENS], max_new_tokens=1)
                document.cache.reset()
            for length in self.lengths:
                if prefill:  # Each length goes on from the one before, as one long prefill would.
                    start = time.perf_counter()
                    document.generate(self._tokens[:length], max_new_tokens=1)
                    prefill_seconds += time.perf_counter() - start
                    yield Row(f"prefill-{length}", method, 1e6 * prefill_seconds)
                else:
                    self._fill(document, length - 1)
                answer = document.generate(self._tokens[:length], max_new_tokens=STEPS + 1, stop=[])
                times = [time.perf_counter() for _ in answer]
                per_token = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
                yield Row(f"token-{length}", method, 1e6 * per_token, self._error(document, length))

    def _fill(self, document: Document, length: int) -> None:
        cache, model = document.cache, document.cache.model
        cache.match_prefix(self._tokens[None, : length + 1])
        if cache.traits.recurrence and cache.length < length:  # Any state will do, but there must be one.
            forward.prefill_chunk(cache, self._tokens[None, : cache.length + 1])
        device = model.device if isinstance(cache.store, Engine) else "cpu"
        append_random_tokens(cache.sequences[0], length - cache.length, device)
        cache.tokens = self._tokens[None, :length]

    def _error(self, document: Document, length: int) -> float | None:
        if length > min(self.lengths[0], 1 << 15):  # The float64 reference would take minutes.
            return None
        error, bound = verify.attention_error(document.cache)
        if not error < bound:
            raise Error(f"attention is {error:.1e} from float64, outside its bound")
        return error
