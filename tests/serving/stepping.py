"""Drives the ranks' side of the model server step by step, in this process."""

import collections
import itertools

import numpy as np
from models.tiny import new_model, prompt

import treedecode
from treedecode.serving.saved_prefixes import SavedPrefixes
from treedecode.serving.steps import LeadingSteps
from treedecode.serving.stored_documents import StoredDocuments
from treedecode.transformers.batching.memory import Memory
from treedecode.transformers.batching.messages import Generate, Prefilled, Sampling, Token
from treedecode.transformers.batching.runner import Runner
from treedecode.transformers.batching.sampling import Sampler
from treedecode.transformers.batching.scheduler import Scheduler

GREEDY = Sampling(temperature=0)
WIDE = {"head_dim": 128, "num_key_value_heads": 2}  # A page then takes whole blocks of the cache.


def text(tokens, seed=0):
    return prompt(tokens, seed=seed)[0].tolist()


class Ranks:
    def __init__(self, engine, family="llama", seed=0, most_running=16, cache_dtype=None, model=None):
        model = model or new_model(family, seed, **WIDE if family == "llama" else {}).to(engine.device)
        self.runner = Runner(treedecode.transformers.attach(model, engine, cache_dtype=cache_dtype), engine, 64)
        self.engine, self.memory = engine, Memory(self.runner.cache, 64)
        self.events, self._ids = collections.defaultdict(list), itertools.count()
        self.runner.prepare_steps(most_running)
        self.runner.warm_up(64)
        self.scheduler = Scheduler(self.runner, self.memory, most_running)
        saved = SavedPrefixes(self.runner.cache, self.memory)
        saved.restore()
        documents = StoredDocuments(engine, self.runner.cache, self.memory, self.scheduler)
        self.steps = LeadingSteps(self.scheduler, saved, documents, Sampler(), None, self._report)

    def _report(self, events):
        for event in events:
            self.events[event.id].append(event)

    def order(self, tokens, max_tokens=6, sampling=GREEDY, **fields):
        return Generate(next(self._ids), np.array(tokens, np.int32).tobytes(), max_tokens, sampling, **fields)

    def step(self, *orders, saving=None):
        self.steps.wait()
        return self.steps.run(list(orders), saving)

    def run(self, *orders):
        """Returns each order's tokens, once there is nothing left to do."""
        self.step(*orders)
        while self.step():
            pass
        assert not self.scheduler.running + self.scheduler.waiting
        return [self.tokens(order) for order in orders]

    def of(self, order, kind):
        return [event for event in self.events[order.id] if isinstance(event, kind)]

    def tokens(self, order, choice=0):
        return [event.token for event in self.of(order, Token) if event.choice == choice]

    def cached(self, order):
        (event,) = self.of(order, Prefilled)
        return event.cached_tokens

    def forget(self):
        while self.memory.index.evict(1 << 30):
            pass
