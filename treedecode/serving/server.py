"""The model server as a tenant of the service: it loads the model on every rank, and on rank 0 talks to the front."""

import dataclasses
import gc
import hashlib
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ..comm.mesh import Mesh
from ..engine.engine import Engine, engine_around
from ..errors import Error
from ..service.protocol.endpoint import Endpoint
from ..service.protocol.frames import Frame
from ..settings import ServiceSettings, api_key_of, parse_rope_scaling
from ..snapshot.manifest import Entry
from ..transformers import attach, load
from ..transformers.answer_text import end_tokens
from ..transformers.batching.memory import Memory
from ..transformers.batching.messages import Event, Generate
from ..transformers.batching.runner import Runner
from ..transformers.batching.sampling import Sampler
from ..transformers.batching.scheduler import Scheduler
from ..transformers.loading import load_tokenizer
from . import saved_prefixes, setup
from .front import Front
from .grammar import Grammars
from .messages import Load, Setup
from .saved_prefixes import SavedPrefixes
from .steps import LeadingSteps, Steps
from .stored_documents import StoredDocuments

if TYPE_CHECKING:
    from ..engine.core import Core

log = logging.getLogger(__name__)
LOAD_SECONDS = 0.1


class ModelServer:
    def __init__(self, settings: ServiceSettings) -> None:
        self._settings, self._most_running = settings, settings.max_num_seqs or setup.MOST_RUNNING
        self._hub = {"revision": settings.revision} if settings.revision else {}
        self.failure: Error | None = None
        self.stepped_at = self._reported_at = 0.0
        self._orders: list[Any] = []
        self._is_busy = False

    def load(self, core: "Core") -> Mesh | None:
        settings, self._core, together = self._settings, core, core.topology.together
        together(lambda: None if core.topology.rank else self._start_front())
        self._engine = engine = engine_around(core)
        source = str(settings.model)
        if engine.device == "cpu":
            torch.set_num_threads(core.backend.threads)
        self._tokenizer = together(
            lambda: None if core.topology.rank else load_tokenizer(source, **self._hub), patient=True
        )
        model = self._load_model(engine)
        self._runner = Runner(attach(model, engine, cache_dtype=settings.cache_dtype), engine, settings.chunk_tokens)
        self._memory = Memory(self._runner.cache, self._runner.chunk_tokens)
        self._most_tokens, self._limit_reason = setup.length_limit(model.config, settings, self._memory.capacity_tokens)
        self._runner.prepare_steps(self._most_running)
        self._runner.warm_up(self._most_tokens)
        return model.partition.mesh if hasattr(model, "partition") else None

    def _load_model(self, engine: Engine) -> Any:
        settings = self._settings
        keywords = self._hub | {"rope_scaling": parse_rope_scaling(settings.rope_scaling)}
        return load(str(settings.model), engine, dtype=settings.dtype, weights=settings.weights or "auto", **keywords)

    def _start_front(self) -> None:
        self._api_key, self._template = api_key_of(self._settings), setup.read_template(self._settings.chat_template)
        self._front = Front(self._settings.host, self._settings.http_port or 0)

    def worth_of(self, entry: Entry) -> int | None:
        return saved_prefixes.worth_of(entry, self._runner.cache)

    def start(self) -> None:
        self._scheduler = Scheduler(self._runner, self._memory, self._most_running)
        self._saved = SavedPrefixes(self._runner.cache, self._memory)
        self._saved.restore()
        self._documents = StoredDocuments(self._engine, self._runner.cache, self._memory, self._scheduler)
        self._following = Steps(self._scheduler, self._saved, self._documents)
        gc.freeze()  # A collection that visits all of torch and transformers would be a gap in every stream.

    def follow(self, frame: Frame) -> None:
        self._following.follow(frame)

    def lead(self, endpoint: Endpoint, broadcast: Callable[[Frame], None]) -> Endpoint:
        front, told = self._front, self._setup(endpoint)
        sampler = Sampler(Grammars(self._tokenizer, told.vocabulary, told.end_tokens), self._engine.device)
        to_others = broadcast if self._core.topology.size > 1 else None
        self._steps = LeadingSteps(self._scheduler, self._saved, self._documents, sampler, to_others, self._report)
        self._orders = front.set_up(told)
        host = f"[{endpoint.host}]" if ":" in endpoint.host else endpoint.host
        url = f"http://{host}:{front.port}/v1"
        log.info("serving %s at %s, for up to %d tokens (%s)", told.name, url, self._most_tokens, self._limit_reason)
        return dataclasses.replace(endpoint, url=url, model=told.name)

    def _setup(self, endpoint: Endpoint) -> Setup:
        settings, model = self._settings, self._runner.model
        return Setup(
            source=str(settings.model),
            revision=settings.revision,
            name=settings.served_model_name or str(settings.model),
            api_key=self._api_key or endpoint.token,
            chat_template=self._template,
            vocabulary=self._runner.vocabulary,
            max_model_len=self._most_tokens,
            limit_reason=self._limit_reason,
            max_num_seqs=self._most_running,
            end_tokens=end_tokens(model, self._tokenizer),
            defaults=setup.sampling_defaults(model),
            state_dir=str(settings.state_dir) if settings.state_dir else None,
        )

    def fileno(self) -> int:
        return self._front.link.socket.fileno()

    def step(self) -> bool:
        link = self._front.link
        self._steps.wait()
        orders: list[Any] = self._orders + link.receive()
        self._orders = []
        if link.closed:
            self.failure = self.failure or self._front.failure()
        if link.unsent:
            link.flush()
        if not (orders or self._is_busy):
            return bool(link.unsent)
        for order in orders:
            if isinstance(order, Generate) and order.salt:  # A salt is a secret, and would go into checkpoints.
                order.salt = hashlib.sha256(order.salt.encode()).hexdigest()
        self._is_busy, self.stepped_at = self._steps.run(orders), time.monotonic()
        if not self._is_busy or self.stepped_at - self._reported_at > LOAD_SECONDS:
            self._report_load()
        return True

    def _report(self, events: list[Event]) -> None:
        self._front.link.send(events)

    def _report_load(self) -> None:
        scheduler, pool, self._reported_at = self._scheduler, self._core.pool, self.stepped_at
        usage = 1 - pool.free_blocks / pool.capacity
        self._front.link.send([Load(len(scheduler.running), len(scheduler.waiting), usage, scheduler.pauses)])

    def on_checkpoint(self, begins: bool) -> None:
        self._steps.wait()
        self._steps.run([], saving=begins)
        self._is_busy = True

    def close(self, reason: str) -> None:
        self._front.close(reason)
