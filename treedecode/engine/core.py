"""The engine's operations. Every rank runs each of them, and they accept or refuse it alike."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from ..api.driver import Handle, Work, check_range
from ..api.geometry import MAX_TOKENS, Geometry
from ..api.options import DEFAULTS, Options
from ..api.tensors import HostTensor, Tensor
from ..api.weights import largest
from ..cache.admission import Admission, Claim
from ..cache.placement import NEVER
from ..cache.pool import Pool
from ..cache.record import LiveShards, Record
from ..cache.shard import Shard
from ..combine.topology import Topology
from ..errors import CacheFull, Error, InvalidRequest, Unavailable
from ..kernels.abi import BLOCK_BYTES
from ..signals import deferred
from ..snapshot.transfer import Steps, Transfer
from ..tracing import traced
from .backend import Backend, Placed
from .catalog import Catalog
from .preconditions import check_capturable, check_kept, check_keys, check_not_torn, check_within, claims_for
from .storage import Storage

TRANSFER_POLL_SECONDS = 0.005
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def operation(
    method: Callable[Concatenate["Core", Arguments], Result],
) -> Callable[Concatenate["Core", Arguments], Result]:
    """Refuses a lost engine, and loses it when this rank may have fallen out of step with the others."""

    @functools.wraps(method)
    def guarded(core: "Core", /, *args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if core.lost:
            raise Unavailable(core.lost)
        try:
            core.backend.tree.check()
            return method(core, *args, **keywords)
        except BaseException as error:
            if core.topology.size > 1 and (isinstance(error, Unavailable) or not isinstance(error, Error)):
                core.lost = f"the engine was lost to an earlier {type(error).__name__}: {error}"
                core.backend.tree.leave()
            raise
        finally:
            while core.pulled:
                core.pulled.pop().push()
            core.backend.leave()

    return traced(guarded)


def bookkeeping(
    method: Callable[Concatenate["Core", Arguments], Result],
) -> Callable[Concatenate["Core", Arguments], Result]:
    """An operation that Ctrl-C must not cut in two. With several ranks it may wait, and Ctrl-C loses the engine."""

    @functools.wraps(method)
    def undivided(core: "Core", /, *args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with deferred() if core.topology.size == 1 else contextlib.nullcontext():
            return method(core, *args, **keywords)

    return operation(undivided)


class Core:
    """The `Driver` that does the work."""

    def __init__(self, topology: Topology, backend: Backend, state_dir: Path | None) -> None:
        self.topology, self.backend, self._pool = topology, backend, Pool(backend, backend.capacity)
        self.catalog = Catalog(self._pool, backend.seat)
        self._admission = Admission(self._pool, backend.seat, topology.gather)
        self.storage = Storage(state_dir, topology.rank, backend, self.catalog, self._admission)
        self.transfer: Transfer | None = None
        self._may_checkpoint = state_dir is not None  # at any moment between two calls
        self.lost: str | None = None
        self.pulled: list[LiveShards] = []  # live shards that this call has read, and must write back
        self._closed = False

    def _enter(self, what: str, tensor: Tensor | None = None) -> None:
        self.backend.enter(tensor)
        if self.backend.capturing:
            raise InvalidRequest(
                f"{what} cannot be part of a CUDA graph: only attend and decode can, at a size that fits one step"
            )

    def _record(self, sequence: int) -> Record:
        """The sequence, with the lengths that graph replays have brought it to."""
        record = self.catalog.get(sequence)
        if record.live and not self.backend.capturing:
            self.pulled.append(record.live)
            if record.live.pull():
                raise CacheFull(
                    "a graph replay went past the sequence's reservation, or back to dropped tokens; it stored nothing "
                    "and yielded NaN, as did any after it. Call reserve() and replay them"
                )
        return record

    @bookkeeping
    def create(self, geometry: Geometry, name: str | None, metadata: str) -> int:
        self.catalog.check_room([name], geometry.layers)
        return self.catalog.add(self.catalog.new_record(geometry, name, metadata, self.catalog.next_number))

    @operation
    def open(self, name: str) -> Handle:
        return self.handle(self.catalog.find(name))

    def handle(self, sequence: int) -> Handle:
        record = self.catalog.get(sequence)
        return Handle(sequence, record.geometry, record.metadata)

    @operation
    def names(self) -> list[str]:
        return self.catalog.names()

    @operation
    def stats(self) -> dict[str, Any]:
        topology, pool = self.topology, self._pool
        mine = {
            "rank": topology.rank,
            "node": topology.node_of[topology.rank],
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "device": self.backend.device,
            "description": self.backend.description,
            "head_group": self.backend.seat.head_group,
            "used_bytes": (pool.capacity - pool.free_blocks) * BLOCK_BYTES,
            "capacity_bytes": pool.capacity * BLOCK_BYTES,
            "sent_bytes": sum(tree.sent_bytes for tree in {self.backend.tree, self.backend.own_tree}),
        }
        path, reason = self.backend.combine_path
        job = {"nodes": topology.nodes, "combine": path, "combine_reason": reason}
        return {"ranks": topology.gather(mine), "sequences": len(self.catalog.records), **job}

    @operation
    def length(self, sequence: int, layer: int) -> int:
        self.backend.enter(None)
        return self._record(sequence).shards[layer].length

    @operation
    def read(self, sequence: int, layer: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        self._enter("read")
        record = self._record(sequence)
        shard, geometry = record.shards[layer], record.geometry
        check_range(start, stop, layer, shard.length)
        check_kept("read from", start if start < stop else shard.length, shard)
        dims = geometry.head_dim, geometry.value_dim
        k, v = (np.zeros((stop - start, geometry.kv_heads, dim), geometry.read_dtype) for dim in dims)
        self.backend.synchronize()
        shard.read_into(k, v, start)
        self.topology.join_disjoint(k)
        self.topology.join_disjoint(v)
        return k, v

    @bookkeeping
    def truncate(self, sequence: int, length: int) -> None:
        self._enter("truncate")
        record = self._record(sequence)
        check_within("truncate to", length, record)
        # What was reserved stays usable, but shrinks to the amount asked for.
        cuts = [
            (shard, min(shard.reserved, length + record.reservation))
            for shard in record.shards
            if shard.length > length
        ]
        for shard, _ in cuts:
            shard.truncate(length)
        record.torn_at = min(record.torn_at, length)
        with contextlib.suppress(CacheFull):  # Pages shared with a fork need copies. Without room the reservation ends.
            self._admission.admit([(shard, length, reserved) for shard, reserved in cuts if reserved > length])
            for shard, reserved in cuts:
                shard.reserved = reserved

    @bookkeeping
    def fork(self, sequence: int, length: int | None, name: str | None, metadata: str | None, replace: bool) -> int:
        self._enter("fork")
        if replace and name is None:
            raise InvalidRequest("replace needs the name that the fork is to take over")
        record, replaced = self._record(sequence), self.catalog.number_of(name) if replace else None
        if replaced is None:
            self.catalog.check_room([name], len(record.shards))
        else:
            self.catalog.check_room([], len(record.shards) - len(self.catalog.get(replaced).shards))
        if length is not None:
            check_within("fork at", length, record)
        fork = record.fork(MAX_TOKENS if length is None else length, name)
        fork.metadata = metadata or record.metadata
        if replaced is not None:
            self._release(replaced)
        return self.catalog.add(fork)

    @bookkeeping
    def reserve(self, sequence: int, tokens: int) -> None:
        self._enter("reserve")
        record = self._record(sequence)
        for layer in range(record.geometry.layers):
            record.drop_old_tokens(layer)  # which graph replays cannot do
        self._admission.admit([claim for shard in record.shards for claim in claims_for(shard, tokens, None)])
        record.reservation = tokens
        for shard in record.shards:
            shard.reserved = shard.length + tokens
            shard.release_beyond(shard.reserved)
        self.backend.synchronize()  # a replay on any stream may follow

    @bookkeeping
    def free(self, sequence: int) -> None:
        self._enter("free")
        self._release(sequence)

    def _release(self, sequence: int) -> None:
        record = self.catalog.remove(sequence)
        if record.live:
            record.live.retire()
        record.release()

    @operation
    def append(self, sequence: int, layer: int, k: Tensor, v: Tensor, at: int | None) -> None:
        self._enter("append", k)
        record = self._record(sequence)
        shard = record.shards[layer]
        check_not_torn(record, shard, at)
        k, v = self._take_tokens(shard, k, v)
        self._admission.admit(claims_for(shard, k.shape[0], at))
        self.backend.store(shard, shard.length, k, v)
        shard.length += k.shape[0]
        record.drop_old_tokens(layer, self._may_checkpoint)

    def _take_tokens(self, shard: Shard, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        dtype, seat = shard.layout.dtype, self.backend.seat
        k, v = self.backend.take_tokens("k", k, dtype), self.backend.take_tokens("v", v, dtype)
        return (k, v) if seat.head_groups == 1 else (k.heads(seat.heads(k.shape[1])), v.heads(seat.heads(k.shape[1])))

    def _own_heads(self, placed: list[Placed], options: Options) -> tuple[list[Placed], Options]:
        """This comes after all checks, which must see the same numbers on every rank."""
        seat, (first, shard, _, _) = self.backend.seat, placed[0]
        spans = seat.heads(first.q.shape[1]), seat.heads(shard.layout.kv_heads * seat.head_groups)
        return [(entry[0].for_heads(*spans), *entry[1:]) for entry in placed], options.for_heads(spans[0])

    @bookkeeping
    def begin(self, sequences: list[int], layer: int, tokens: list[int], at: list[int | None]) -> None:
        self._enter("a call this large")
        shards = [self._record(sequence).shards[layer] for sequence in sequences]
        for sequence, shard, count, length in zip(sequences, shards, tokens, at, strict=True):
            if count:
                check_not_torn(self.catalog.get(sequence), shard, length)
        self._admission.admit([claim for entry in zip(shards, tokens, at, strict=True) for claim in claims_for(*entry)])
        for shard, count in zip(shards, tokens, strict=True):
            shard.filled, shard.promised = 0, count

    @operation
    def fill(self, sequence: int, layer: int, k: Tensor, v: Tensor) -> None:
        self._enter("append", k)
        shard = self.catalog.get(sequence).shards[layer]
        if shard.filled + k.shape[0] > shard.promised:
            raise InvalidRequest(f"the upload was opened for {shard.promised} tokens, and these would exceed that")
        self.backend.store(shard, shard.length + shard.filled, *self._take_tokens(shard, k, v))
        shard.filled += k.shape[0]

    @bookkeeping
    def end(self, sequences: list[int], layer: int, commit: bool) -> None:
        self.backend.enter(None)
        shards = [self._record(sequence).shards[layer] for sequence in sequences]
        complete = all(shard.filled == shard.promised for shard in shards)
        for sequence, shard in zip(sequences, shards, strict=True):
            if commit and complete and shard.filled:
                shard.length += shard.filled
                self.catalog.get(sequence).drop_old_tokens(layer, self._may_checkpoint)
            elif shard.promised:
                shard.release_beyond(max(shard.length, shard.reserved))
            shard.filled = shard.promised = 0
        if commit and not complete:
            raise InvalidRequest("the upload was committed before all of its tokens had come, and has been dropped")

    def takes_whole(self, work: Work, options: Options) -> bool:
        record = self.catalog.records.get(work.sequence)
        if record is None or record.geometry.reproducible or self.backend.seat.group_sizes[1:]:
            return False
        return self.backend.takes_whole(work, record.geometry.layout, options)

    def steps_alone(self, works: list[Work]) -> bool:
        """Whether a service's only main rank can take this step without a word from the spare ones."""
        if self.backend.topology.size > 1:
            return False
        for work in works:
            if not (record := self.catalog.records.get(work.sequence)):
                return False
            shard, new_tokens = record.shards[work.layer], work.k.shape[0] if work.k else 0
            if shard.placement.spill_page < NEVER or shard.length + shard.filled + new_tokens > shard.writable:
                return False
        return True

    @operation
    def step(self, works: list[Work], options: Options) -> tuple[Any, Any]:
        backend = self.backend
        backend.enter(works[0].q)
        placed: list[Placed] = []
        claims: list[Claim] = []
        # Ranks compare a hash of this. It holds only numbers, whose hashes are the same in every process.
        call: tuple[float, ...] = options.causal, options.scale or 0, options.window or 0, options.softcap or 0
        for index, work in enumerate(works):
            record = self._record(work.sequence)
            shard = record.shards[work.layer]
            length = shard.length if work.later is None else shard.length + shard.filled
            new_tokens = work.k.shape[0] if work.k else 0
            if record.torn_at and new_tokens:
                check_not_torn(record, shard, work.at)
            if work.at is not None or length + new_tokens > shard.writable:
                claims += claims_for(shard, new_tokens, work.at)
            if work.q.shape[0] > new_tokens or work.later or options.sights or shard.kept_from:
                check_keys(work, options, index, shard, length + new_tokens)
            live = self._live_address(record, work, new_tokens, options) if backend.capturing else 0
            placed.append((backend.take(work, shard.layout.dtype), shard, length, live))
            call += work.sequence, work.layer, length, new_tokens, *work.q.shape
        if options is not DEFAULTS and options.has_arrays:
            options = options.with_arrays(backend.take_option)
        if claims:
            self._admission.admit(claims)
        if backend.seat.head_groups > 1:
            placed, options = self._own_heads(placed, options)
        result = backend.step(placed, options, hash(call) & 0xFFFFFFFF)
        if not backend.capturing:
            try:
                self._commit(placed)
            except BaseException:  # After Ctrl-C the whole batch still grows. Deferring signals would cost every step.
                self._commit(placed)
                raise
        return result

    def _commit(self, placed: list[Placed]) -> None:
        for work, shard, length, _ in placed:
            if work.k:
                shard.length = length + work.k.shape[0]
                record = self.catalog.records[work.sequence]
                if record.geometry.retain:
                    record.drop_old_tokens(work.layer, self._may_checkpoint)

    @operation
    def weights(
        self, work: Work, options: Options, lse: Tensor, start: int, stop: int, top: int | None
    ) -> tuple[np.ndarray, ...]:
        placed, options = self._to_weigh(work, options, start, stop)
        heads = self.backend.seat.heads(lse.shape[1])
        own_lse = np.ascontiguousarray(lse.to_host()[:, heads])
        hidden = 0 if top is None else -1  # so that it comes after every key that is seen
        found = self.backend.weights(placed, options, HostTensor(own_lse, own_lse), start, stop, hidden)
        if self.backend.seat.head_groups > 1:
            found = np.pad(found, [(0, 0), (heads.start, lse.shape[1] - heads.stop), (0, 0)])
        self.topology.join_disjoint(found)
        if top is None:
            return (found,)
        return largest(found, np.broadcast_to(np.arange(start, stop, dtype=np.int32), found.shape), top)

    def weights_writer(self, work: Work, options: Options) -> Callable[[Tensor, Tensor], None] | None:
        geometry = self.catalog.get(work.sequence).geometry
        alone = self.topology.size == 1 and not geometry.reproducible
        if alone and self.backend.writes_weights(work, geometry.layout, options):
            return functools.partial(self._write_weights, work, options)
        return None

    @operation
    def _write_weights(self, work: Work, options: Options, lse: Tensor, out: Tensor) -> None:
        self.backend.write_weights(*self._to_weigh(work, options, 0, out.shape[2]), lse, out)

    def _to_weigh(self, work: Work, options: Options, start: int, stop: int) -> tuple[Placed, Options]:
        self._enter("weights", work.q)
        shard = self._record(work.sequence).shards[work.layer]
        check_range(start, stop, work.layer, shard.length)
        check_keys(work, options, 0, shard, shard.length)
        taken = self.backend.take(work, shard.layout.dtype), shard, shard.length, 0
        (placed,), options = self._own_heads([taken], options.with_arrays(self.backend.take_option))
        return placed, options

    def _live_address(self, record: Record, work: Work, new_tokens: int, options: Options) -> int:
        check_capturable(record, work, new_tokens, options)
        record.live = record.live or self.backend.make_live(record.shards)
        return record.live.address(work.layer)

    @bookkeeping
    def begin_transfer(self, steps: Steps) -> None:
        """`advance_transfer` must follow until it is done. Other operations may come between."""
        self._enter("a save or load")
        self.transfer = Transfer(steps, self.topology.gather)

    @bookkeeping
    def advance_transfer(self, patience: float) -> tuple[bool, Any]:
        """Whether it is done, and its result."""
        self.backend.enter(None)
        transfer = self.transfer
        assert transfer
        try:
            done = transfer.advance(patience)
        except BaseException:
            self._abandon_transfer()
            raise
        self.transfer = None if done else transfer
        return done, transfer.result

    def _abandon_transfer(self) -> None:
        if self.transfer:
            self.transfer.abandon()
            self.transfer = None

    def run_transfer(self, steps: Steps) -> Any:
        try:
            self.begin_transfer(steps)
            while not (progress := self.advance_transfer(TRANSFER_POLL_SECONDS))[0]:
                pass
        finally:
            self._abandon_transfer()  # after Ctrl-C
        return progress[1]

    def saving(self, sequence: int, snapshot: str) -> Steps:
        yield from self.storage.save(self._record(sequence), snapshot)

    def checkpointing(self) -> Steps:
        for record in self.catalog.records.values():
            if record.live and record.name is not None:
                record.live.pull()
        yield from self.storage.checkpoint()

    def save(self, sequence: int, snapshot: str) -> None:
        self.run_transfer(self.saving(sequence, snapshot))

    def load(self, snapshot: str, name: str | None) -> Handle:
        return self.handle(self.run_transfer(self.storage.load(snapshot, name)))

    def close(self) -> None:
        try:
            if not self.lost and self.storage.wants_checkpoint:
                self.run_transfer(self.checkpointing())
        finally:
            self.shut_down()

    def shut_down(self) -> None:
        """`close` without the checkpoint, for which every rank would have to be here."""
        if self._closed:
            return
        self._closed, was_lost, self.lost = True, self.lost, "the engine is closed"
        self._abandon_transfer()
        self.storage.close()
        self.catalog.clear()
        self.backend.close()
        self.backend.tree.leave()
        if not was_lost:  # else a collective may still be pending
            for topology in dict.fromkeys((self.backend.topology, self.topology)):
                topology.close()
