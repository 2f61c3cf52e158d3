"""Decides on rank 0 which requests may run now, which have to wait, and which steps run as one batch."""

import time
from typing import TYPE_CHECKING, Any

from ...engine.catalog import freed
from ...errors import CacheFull, Error, InvalidRequest, SnapshotError, Unavailable
from ...kernels.abi import CHUNK_BYTES, STEP_SEQUENCES
from ..protocol.frames import SMALL_BYTES, Frame, error_frame
from . import handlers
from .budget import MemoryBudget
from .fairness import Fairness
from .session import Request, Session, Step, Upload, server_request
from .transfers import Transfers

if TYPE_CHECKING:
    from ...engine.core import Core
    from ..ranks.relay import Relay
    from .metrics import Metrics

STEPS = ("attend", "decode")
Batch = list[tuple[Request, Step]]


class Dispatcher:
    """A client has one request at a time, so no queue here is longer than the list of clients."""

    def __init__(
        self, core: "Core", relay: "Relay | None", metrics: "Metrics | None", checkpoint_every: float | None
    ) -> None:
        self._core, self._relay, self._metrics = core, relay, metrics
        self._uploaders: dict[int, Session] = {}  # For each locked sequence, the client whose upload locked it.
        self._steps: dict[tuple[Any, ...], Batch] = {}
        self._waiting: list[Request] = []  # These wait for a lock, for fairness, or for memory for their reply.
        self._waiting_for_pages: list[Request] = []  # These wait until the running save releases its pages.
        self._fairness, self.reply_budget = Fairness(), MemoryBudget[Session]()
        self.transfers = Transfers(core, self.run_on_all_ranks, checkpoint_every)
        self.served_at, self.stopped = 0.0, False
        self.extra_stats: dict[str, Any] = {"state_dir": str(core.storage.state_dir)} if core.storage.state_dir else {}

    @property
    def queue_depth(self) -> int:
        return len(self._waiting) + len(self._waiting_for_pages) + len(self.transfers.queue)

    def serve(self, arrived: list[tuple[Session, Frame]]) -> None:
        """Answers every request that can be answered now, starting with those that have waited."""
        if self.transfers.busy:
            self.transfers.advance()
        if self._waiting_for_pages and not self.transfers.pins_pages:
            self._waiting, self._waiting_for_pages = self._waiting_for_pages + self._waiting, []
        requests, self._waiting, self.served_at = self._waiting, [], time.monotonic()
        for session, frame in arrived:
            try:
                requests.append(frame.request or Request(frame, session))
                # Only steps are cached in parsed form, because a small `create` can expand to thousands of layers.
                frame.request = requests[-1] if requests[-1].name in STEPS else None
            except Error as error:
                session.reply(error_frame(error))
        for request in requests:
            if self.stopped:
                return  # A change made now would be missing from the last checkpoint.
            if (step := request.step) and not self._uploaders and step.reply_bytes <= SMALL_BYTES:
                self._steps.setdefault(step.batch_key, []).append((request, step))  # It was checked when first sent.
                continue
            try:
                self._schedule(request)
            except Error as error:
                self._refuse(request, error)
        self._run_steps()
        if self._uploaders:
            waiting = set(self._waiting)
            self._fairness.served([request.session for request in requests if request not in waiting], self.served_at)

    @property
    def has_work(self) -> bool:
        """Whether `serve` should be called soon, even if nothing arrives."""
        return bool(self._waiting) or self.transfers.busy

    def _schedule(self, request: Request) -> None:
        session, step = request.session, None
        self._check_access(request)
        documents = self._core.storage.documents if request.name == "open" and not session.upload else None
        if documents and documents.can_open(request.arguments["name"]):
            request = server_request("open_document", **request.arguments)
            request.session = session
        if self._fairness.must_yield(session) if session.upload else self._blockers(request):
            self.reply_budget.release(session)  # The upload that blocks this request may need that memory.
            self._waiting.append(request)
            return
        if request.name in STEPS:
            step = request.step or handlers.parse_step(self._core, request)
            # A step that uses `later` is valid only while the upload lasts, so it is checked every time.
            request.step = step if all(work.later is None for work in step.works) else None
        reply_bytes = step.reply_bytes if step else CHUNK_BYTES if request.traits.large_reply else 0
        if not self.reply_budget.acquire(session, reply_bytes):
            self._waiting.append(request)
        elif step:
            self._steps.setdefault(step.batch_key, []).append((request, step))
        elif request.traits.background:
            self.transfers.queue.append(request)
        else:
            self._run_steps()  # Queued steps go first, because this request might lock or free their sequences.
            session.reply(request.operation.encode_reply(self._run(request, session)))

    def _check_access(self, request: Request) -> None:
        session, upload, name = request.session, request.session.upload, request.name
        for sequence in request.sequences:
            if sequence not in session.unnamed and self._core.catalog.get(sequence).name is None:
                raise freed()  # It belongs to another client, so this one must not learn that it exists.
        if upload and not request.traits.in_upload:
            raise InvalidRequest(f"{name} has to follow the end of the open upload")
        if name in ("fill", "end"):
            if not upload or request.arguments["layer"] != upload.layer or request.sequences[0] not in upload.sequences:
                raise InvalidRequest(f"{name} needs an open upload of that sequence and layer")
            if name == "end" and request.sequences != upload.sequences:
                raise InvalidRequest("end must name the sequences that begin named")
        if name == "attend":
            for sequence, work in zip(request.sequences, request.arguments["works"], strict=True):
                if work.later is not None and self._uploaders.get(sequence) is not session:
                    raise InvalidRequest("later needs an open upload of that sequence")

    def _refuse(self, request: Request, error: Error) -> None:
        if isinstance(error, Unavailable):  # A rank is lost, which ends the job.
            raise error
        if isinstance(error, CacheFull) and self.transfers.pins_pages:
            self._waiting_for_pages.append(request)
        else:
            request.session.reply(error_frame(error))

    def _blockers(self, request: Request) -> set[Session]:
        """Returns the clients whose uploads have locked a sequence that the request would change."""
        changed: list[Any] = request.sequences if request.traits.writes else []
        if request.arguments.get("replace"):
            changed = [self._core.catalog.number_of(request.arguments["name"])]
        return {self._uploaders[sequence] for sequence in changed if sequence in self._uploaders}

    def blocking_sessions(self) -> set[Session]:
        return {blocker for request in self._waiting for blocker in self._blockers(request)}

    def disconnect(self, session: Session) -> None:
        """Undoes the client's open upload and frees its unnamed sequences."""
        for queue in (self._waiting, self._waiting_for_pages, self.transfers.queue):
            queue[:] = [request for request in queue if request.session is not session]
        self.transfers.forget(session)
        self.reply_budget.release(session)
        if session.upload:
            self._run(server_request("end", **session.upload._asdict(), commit=False), session)
        for sequence in list(session.unnamed):
            self._run(server_request("free", sequence=sequence), session)

    def stop(self, checkpoint: bool = True) -> None:
        if reason := self.transfers.finish(checkpoint):
            raise SnapshotError(f"the last checkpoint failed: {reason}")
        self.stopped = True

    def broadcast(self, frame: Frame) -> None:
        if self._relay:
            self._relay.send(frame)

    def run_on_all_ranks(self, request: Request) -> Any:
        if request.traits.collective:
            self.broadcast(request)
        return handlers.execute(self._core, request)

    def _run(self, request: Request, session: Session) -> Any:
        """Runs a request that is not a step, and keeps track of what the session holds."""
        name = request.name
        if name == "stop":
            return self.stop(**request.arguments)
        if name == "end":  # The upload is closed even if the engine refuses to commit it.
            session.upload = None
            self._uploaders = {number: owner for number, owner in self._uploaders.items() if owner is not session}
        result = self.run_on_all_ranks(request)
        if name in ("create", "fork") and request.arguments["name"] is None:
            session.unnamed.add(result)
        elif name == "marked_state":
            session.unnamed.add(result.number)
        elif name == "free":
            session.unnamed.discard(request.sequences[0])
        elif name == "stats":
            result |= self.extra_stats
        elif name == "begin":
            session.upload = Upload(request.sequences, request.arguments["layer"])
            self._uploaders.update(dict.fromkeys(request.sequences, session))
        return result

    def _run_steps(self) -> None:
        while self._steps:
            batch: Batch = []
            sequences, rows = set[int](), 0
            for request, step in self._steps.pop(next(iter(self._steps))):
                full = rows + step.rows > step.max_rows or len(sequences) + len(step.works) > STEP_SEQUENCES
                if full or not sequences.isdisjoint(request.sequences):
                    self._run_batch(batch)
                    batch, sequences, rows = [], set(), 0
                batch.append((request, step))
                sequences.update(request.sequences)
                rows += step.rows
            self._run_batch(batch)

    def _run_batch(self, batch: Batch) -> None:
        if metrics := self._metrics:
            metrics.begin_step([request.session.requested_at for request, _ in batch])
        works = [work for _, step in batch for work in step.works]
        # CPU ranks that hold no tokens only update their lengths, so the relay to them can follow the replies.
        relays_later = self._relay is not None and self._core.steps_alone(works)
        if self._relay and not relays_later:
            self._relay.send(_merge_requests(batch))
        if metrics:
            metrics.end_phase("relay")
        try:
            out, lse = self._core.step(works, batch[0][1].options)
        except Error as error:
            if len(batch) == 1 or isinstance(error, Unavailable):
                return self._refuse(batch[0][0], error)
            for entry in batch:  # A refused batch changes nothing, so retry its requests singly to find the bad ones.
                self._run_batch([entry])
            return None
        if metrics:
            metrics.end_phase("attend")
        results, start = [out] if lse is None else [out, lse], 0
        for request, step in batch:
            # A view would keep the whole batch's output alive for a client that does not read its reply.
            own = results if len(batch) == 1 else [result[start : start + step.queries].copy() for result in results]
            request.session.reply(Frame({}, own))
            start += step.queries
        if relays_later:
            self.broadcast(_merge_requests(batch))
        if metrics:
            metrics.end_phase("reply")
        return None


def _merge_requests(batch: Batch) -> Frame:
    if len(batch) == 1:
        return batch[0][0]
    lists = {key: [entry for request, _ in batch for entry in request.header[key]] for key in ("sequences", "works")}
    return Frame(batch[0][0].header | lists, [array for request, _ in batch for array in request.arrays])
