"""A batch whose sequences join, leave, fork and are cut, beside a plain copy of what each should hold."""

import numpy as np
from support import assert_close, step_for, to_numpy, tokens_for

from treedecode import reference


def causal_reference(q, k, v, window=None):
    """In chunks, the reference skips the keys after each chunk, and its scores stay in the CPU's cache."""
    outs, seen = [], len(k) - len(q)
    for chunk in np.split(q, range(64, len(q), 64)):
        seen += len(chunk)
        outs.append(reference.attention(chunk, k[:seen], v[:seen], window=window)[0])
    return np.concatenate(outs)


class Tracked:
    """`history` has the keys and the values of each layer."""

    def __init__(self, seq, history):
        self.seq, self.history = seq, history

    @classmethod
    def new(cls, store, rng, tokens, geometry):
        seq = store.create(**geometry)
        tracked = cls(seq, [tokens_for(rng, seq, tokens, layer) for layer in range(seq.layers)])
        for layer, (k, v) in enumerate(tracked.history):
            seq.append(k, v, layer)
        return tracked

    @property
    def length(self):
        return len(self.history[0][0])

    def first(self, length):
        return [(k[:length], v[:length]) for k, v in self.history]


class Batch:
    def __init__(self, engine, rng, tokens, q_heads, **geometry):
        self.engine, self.rng, self.q_heads, self.geometry = engine, rng, q_heads, geometry
        self.like, self.starts = engine.create(**geometry), np.cumsum([0, *tokens])
        self.step, self.slots = engine.planned_step(self.like, len(tokens), tokens), [None] * len(tokens)

    @property
    def seqs(self):
        return [tracked and tracked.seq for tracked in self.slots]

    def replace(self, slot, tracked):
        if self.slots[slot]:
            self.slots[slot].seq.free()
        self.slots[slot] = tracked

    def join(self, slot, tokens):
        self.replace(slot, Tracked.new(self.engine, self.rng, tokens, self.geometry))

    def change_at_random(self):
        (slot, other), action = self.rng.integers(len(self.slots), size=2), self.rng.integers(5)
        source = self.slots[other]
        kept = source and source.length - (0 if source.seq.retain else int(self.rng.integers(source.length + 1)))
        if action == 0:
            self.replace(slot, None)
        elif action == 1 and source:
            self.replace(slot, Tracked(source.seq.fork(kept), source.first(kept)))
        elif action == 2 and source:
            source.seq.truncate(kept)
            source.history = source.first(kept)
        elif action == 3:
            self.slots[slot], self.slots[other] = source, self.slots[slot]
        else:
            self.join(slot, int(self.rng.integers(300)))

    def inputs(self, layer):
        """Returns new q, k and v with all heads."""
        return step_for(self.rng, self.like, self.q_heads, self.starts[-1], layer)

    def own(self, array):
        return array[:, self.step.heads(array.shape[1])]

    def check(self, layer, inputs, out, window=None):
        """Adds the new tokens to the copies, and compares every row of this rank's heads with float64."""
        out = to_numpy(out)
        for tracked, start, stop in zip(self.slots, self.starts, self.starts[1:], strict=False):
            q, *new = (array[start:stop] for array in inputs)
            if not tracked:
                assert not out[start:stop].any()
                continue
            tracked.history[layer] = tuple(map(np.concatenate, zip(tracked.history[layer], new, strict=True)))
            expected = causal_reference(*map(self.own, (q, *tracked.history[layer])), window)
            assert_close(out[start:stop], expected, self.like.dtype)

    def free(self):
        for slot in range(len(self.slots)):
            self.replace(slot, None)
        self.like.free()
