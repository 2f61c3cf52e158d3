"""Several clients at once, each making random calls and checking them against NumPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, eventually, step_for, tokens_for, used_bytes

import treedecode
from treedecode import reference

LAYERS, CALLS = 2, 400


class Model:
    """Each sequence or snapshot is a list of arrays [k or v, tokens, heads, dim], by layer."""

    def __init__(self, client, seed):
        self.client, self.seed, self.rng = client, seed, np.random.default_rng(seed)
        self.sequences, self.snapshots = {}, {}

    def pick(self, among):
        return list(among)[self.rng.integers(len(among))]

    def new_name(self):
        return self.pick([None, f"{self.seed}-{self.rng.integers(1 << 60)}"])

    def create(self, _):
        seq = self.client.create(kv_heads=2, head_dim=24, dtype="float32", layers=LAYERS, name=self.new_name())
        self.sequences[seq] = [np.zeros((2, 0, 2, 24), np.float32)] * LAYERS

    def extend(self, seq, layer, k, v):
        self.sequences[seq][layer] = np.concatenate([self.sequences[seq][layer], [k, v]], axis=1)
        return self.sequences[seq][layer]

    def append(self, seq):
        layer, (k, v) = self.pick(range(LAYERS)), tokens_for(self.rng, seq, self.pick([0, 1, 63, 700, 700, 25_000]))
        seq.append(k, v, layer)
        self.extend(seq, layer, k, v)

    def decode(self, seq):
        layer, (q, k, v) = self.pick(range(LAYERS)), step_for(self.rng, seq, 4, self.pick([1, 1, 5]))
        assert_close(seq.decode(q, k, v, layer), reference.attention(q, *self.extend(seq, layer, k, v))[0], "float32")

    def cut(self, seq):
        length = self.pick(range(max(tokens.shape[1] for tokens in self.sequences[seq]) + 1))
        return length, [tokens[:, :length] for tokens in self.sequences[seq]]

    def truncate(self, seq):
        length, self.sequences[seq] = self.cut(seq)
        seq.truncate(length)

    def fork(self, seq):
        length, layers = self.pick([self.cut(seq), (None, list(self.sequences[seq]))])
        self.sequences[seq.fork(length, name=self.new_name())] = layers

    def save(self, seq):
        seq.save(snapshot := f"{self.seed}-{self.pick(range(3))}")
        self.snapshots[snapshot] = list(self.sequences[seq])

    def load(self, _):
        if self.snapshots:
            snapshot = self.pick(self.snapshots)
            self.sequences[self.client.load(snapshot, name=self.new_name())] = list(self.snapshots[snapshot])

    def free(self, seq):
        for layer, tokens in enumerate(self.sequences.pop(seq)):
            assert np.array_equal(seq.read(layer), tokens)
        seq.free()

    def run(self):
        calls = [self.create, self.truncate, self.fork, self.save, self.load, *[self.append, self.decode] * 2]
        for _ in range(CALLS):
            if not self.sequences:
                self.create(None)
            (self.free if len(self.sequences) > 3 else self.pick(calls))(self.pick(self.sequences))
        for seq in list(self.sequences):
            self.free(seq)


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 8), marks=pytest.mark.slow)], ids=str)
def test_random_calls_from_several_clients(endpoint, client, seeds):
    def run(seed):
        with treedecode.connect(endpoint) as mine:
            Model(mine, seed).run()

    with ThreadPoolExecutor(len(seeds)) as threads:
        list(threads.map(run, seeds))
    eventually(lambda: not any(used_bytes(client)))
