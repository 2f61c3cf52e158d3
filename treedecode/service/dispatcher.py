"""Rank 0's order of business: whose sequence is whose, who has to wait, and which steps can share a launch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import checks
from ..engine.catalog import freed
from ..errors import Error, InvalidRequest, Unavailable
from ..kernels.abi import STEP_SEQUENCES
from . import commands
from .protocol import Frame

if TYPE_CHECKING:
    from ..engine.core import Core
    from .relay import Relay

INSIDE_UPLOAD = ("fill", "attend", "weights", "read", "length", "end")


class Upload(NamedTuple):
    sequences: list[int]
    layer: int


@dataclass(eq=False)
class Session:
    """A client, as far as the order of requests is concerned."""

    reply: Callable[[Frame], None]
    unnamed: set[int] = field(default_factory=set)
    upload: Upload | None = None


Request = tuple[Session, Frame]
StepRequest = tuple[Session, Frame, commands.Step]


def error_frame(error: Error) -> Frame:
    return Frame({"error": type(error).__name__, "message": str(error)}, [])


class Dispatcher:
    def __init__(self, core: "Core", relay: "Relay | None") -> None:
        self._core, self._relay = core, relay
        self._holders: dict[int, Session] = {}  # sequences with an open upload
        self.waiting: list[Request] = []
        self.stopping = False

    def serve(self, arrived: list[Request]) -> None:
        """Answers every request that can be answered now, those that have waited first."""
        requests, self.waiting = self.waiting + arrived, []
        steps: dict[tuple[Any, ...], list[StepRequest]] = {}
        for session, frame in requests:
            if frame.memo and not self._holders:  # this very step has passed the checks before
                steps.setdefault(frame.memo.kind, []).append((session, frame, frame.memo))
                continue
            try:
                command = commands.command_for(frame)
                self._check_access(session, frame)
                if command.writes and self._holders and self.blockers(frame):
                    self.waiting.append((session, frame))
                elif command.batched and command.arrays:
                    step = commands.parse_step(self._core, frame)
                    self._check_later(session, frame, step)
                    steps.setdefault(step.kind, []).append((session, frame, step))
                else:
                    self._run_steps(steps)  # this request might hold or free what those are about
                    session.reply(self._run(session, frame))
            except Unavailable:
                raise
            except Error as error:
                session.reply(error_frame(error))
        self._run_steps(steps)

    def blockers(self, frame: Frame) -> set[Session]:
        return {self._holders[sequence] for sequence in frame.header["sequences"] if sequence in self._holders}

    def disconnect(self, session: Session) -> None:
        """Undoes the client's open upload and frees its unnamed sequences."""
        self.waiting = [request for request in self.waiting if request[0] is not session]
        if session.upload:
            self._run(session, Frame({"op": "end", **session.upload._asdict(), "commit": False}, []))
        for sequence in list(session.unnamed):
            self._run(session, Frame({"op": "free", "sequences": [sequence]}, []))

    def release_workers(self) -> None:
        self._tell_workers(Frame({"op": "stop"}, []))

    def _tell_workers(self, frame: Frame) -> None:
        if self._relay:
            self._relay.send(frame)

    def _check_access(self, session: Session, frame: Frame) -> None:
        header, upload = frame.header, session.upload
        for sequence in header.get("sequences", ()):
            if sequence not in session.unnamed and self._core.catalog.get(sequence).name is None:
                raise freed()  # another client's, which this one cannot know of
        if upload and header["op"] not in INSIDE_UPLOAD:
            raise InvalidRequest(f"{header['op']} has to follow the end of the open upload")
        if header["op"] in ("fill", "end"):
            if not upload or header.get("layer") != upload.layer or header["sequences"][0] not in upload.sequences:
                raise InvalidRequest(f"{header['op']} needs an open upload of that sequence and layer")
            if header["op"] == "end":
                checks.flag("commit", header.get("commit"))
                if header["sequences"] != upload.sequences:
                    raise InvalidRequest("end must name the sequences that begin named")

    def _check_later(self, session: Session, frame: Frame, step: commands.Step) -> None:
        for work in step.works:
            if work.later is None:
                continue
            frame.memo = None  # it is right only while the upload lasts
            if self._holders.get(work.sequence) is not session:
                raise InvalidRequest("later needs an open upload of that sequence")

    def _run(self, session: Session, frame: Frame) -> Frame:
        header, op = frame.header, frame.header["op"]
        if op == "stop":
            self.stopping = True
            return Frame({}, [])
        if commands.COMMANDS[op].collective:
            self._tell_workers(frame)
        if op == "end":  # closes the upload even when it is refused
            session.upload = None
            for sequence in header["sequences"]:
                del self._holders[sequence]
        reply = commands.execute(self._core, frame)
        if op in ("create", "fork") and header.get("name") is None:
            session.unnamed.add(reply.header["sequence"])
        elif op == "free":
            session.unnamed.discard(header["sequences"][0])
        elif op == "begin":
            session.upload = Upload(header["sequences"], header["layer"])
            self._holders.update(dict.fromkeys(header["sequences"], session))
        return reply

    def _run_steps(self, steps: dict[tuple[Any, ...], list[StepRequest]]) -> None:
        while steps:
            batch: list[StepRequest] = []
            sequences: set[int] = set()
            rows = 0
            for request in steps.pop(next(iter(steps))):
                _, frame, step = request
                more = frame.header["sequences"]
                full = rows + step.rows > step.geometry.step_rows or len(sequences) + len(more) > STEP_SEQUENCES
                if full or not sequences.isdisjoint(more):
                    self._run_batch(batch)
                    batch, sequences, rows = [], set(), 0
                batch.append(request)
                sequences.update(more)
                rows += step.rows
            self._run_batch(batch)

    def _run_batch(self, batch: list[StepRequest]) -> None:
        """One launch and one combine for several clients."""
        if self._relay:
            self._relay.send(_merged([frame for _, frame, _ in batch]) if batch[1:] else batch[0][1])
        try:
            out, lse = self._core.step([work for _, _, step in batch for work in step.works], batch[0][2].options)
        except Unavailable:
            raise
        except Error as error:
            # A refused step changes nothing, so each can be tried alone and only the guilty ones fail.
            if len(batch) == 1:
                batch[0][0].reply(error_frame(error))
            else:
                for request in batch:
                    self._run_batch([request])
            return
        start = 0
        for session, _, step in batch:
            stop = start + step.tokens
            session.reply(Frame({}, [out[start:stop]] if lse is None else [out[start:stop], lse[start:stop]]))
            start = stop


def _merged(frames: list[Frame]) -> Frame:
    lists = {key: [entry for frame in frames for entry in frame.header[key]] for key in ("sequences", "works")}
    return Frame(frames[0].header | lists, [array for frame in frames for array in frame.arrays])
