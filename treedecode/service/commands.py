"""Turns request frames into engine calls. Every rank runs this on the same frames, and so answers alike."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import checks
from ..api.driver import Handle, Work, check_batch, check_options, fits_one_step, step_rows
from ..api.geometry import MAX_TOKENS, Geometry
from ..api.metadata import checked_text
from ..api.options import Options
from ..api.sequence import optional_count, optional_name, token_count
from ..api.tensors import KERNEL_CODES, HostTensor
from ..errors import InvalidRequest
from ..kernels.abi import STEP_WEIGHTS
from .protocol import Frame, Header
from .wire_options import decode_options

if TYPE_CHECKING:
    from ..engine.core import Core

MAX_NESTING = 8


def _list(header: Header, key: str, count: int) -> list[Any]:
    values = header.get(key)
    if type(values) is not list or len(values) != count:
        raise InvalidRequest(f"{key} must be a list with one entry per sequence")
    return values


def _map(header: Header, key: str) -> dict[str, Any]:
    values = header.get(key, {})
    if type(values) is not dict:
        raise InvalidRequest(f"{key} must be a map")
    return values


def _target(core: "Core", header: Header) -> tuple[int, int, Geometry]:
    sequence = header["sequences"][0]
    geometry = core.catalog.get(sequence).geometry
    return sequence, geometry.check_layer(header.get("layer")), geometry


def _check_chunk(tokens: int, geometry: Geometry) -> None:
    if tokens > geometry.chunk_tokens:
        raise InvalidRequest(f"one frame carries at most {geometry.chunk_tokens} tokens of this sequence, not {tokens}")


def _check_floats(arrays: list[np.ndarray]) -> None:
    if any(array.dtype not in KERNEL_CODES for array in arrays):
        raise InvalidRequest("q, k and v must hold floating-point numbers")


def _tokens(geometry: Geometry, arrays: list[np.ndarray]) -> tuple[HostTensor, HostTensor]:
    k, v = arrays
    _check_floats(arrays)
    geometry.check_tokens(k.shape, v.shape)
    _check_chunk(len(k), geometry)
    return HostTensor(k, k), HostTensor(v, v)


class Step(NamedTuple):
    works: list[Work]
    geometry: Geometry
    options: Options
    rows: int
    tokens: int  # of queries
    kind: tuple[Any, ...]  # steps of one kind can share a launch


def parse_step(core: "Core", frame: Frame) -> Step:
    frame.memo = frame.memo or _parse_step(core, frame)
    return frame.memo


def _parse_step(core: "Core", frame: Frame) -> Step:
    header = frame.header
    sequences, appends = header["sequences"], header["op"] == "decode"
    arrays = frame.arrays[:-1] if header["op"] == "weights" else frame.arrays
    tensors = iter([HostTensor(array, array) for array in arrays])
    _check_floats(arrays[: len(sequences) * (3 if appends else 1)])
    works, geometries = [], []
    for sequence, entry in zip(sequences, _list(header, "works", len(sequences)), strict=True):
        if type(entry) is not list or len(entry) != 3 or entry[2 if appends else 1] is not None:
            raise InvalidRequest(
                "each entry of works must be [layer, at, nil] to decode, or [layer, nil, later] to attend"
            )
        geometry = core.catalog.get(sequence).geometry
        work = Work(sequence, geometry.check_layer(entry[0]), next(tensors))
        if appends:
            work.k, work.v, work.at = next(tensors), next(tensors), optional_count("at", entry[1])
        else:
            work.later = optional_count("later", entry[2])
        work.check(geometry)
        works.append(work)
        geometries.append(geometry)
    if len(works) > 1:
        check_batch(sequences, geometries)
        if len({work.q.like.dtype for work in works}) > 1:
            raise InvalidRequest("the queries of one step must have one dtype")
    options, q = decode_options(_map(header, "options"), tensors, len(works)), frame.arrays[0]
    if next(tensors, None):
        raise InvalidRequest("the request has more arrays than its works and options name")
    check_options(works, options)
    if not fits_one_step(works, geometries[0], options):
        raise InvalidRequest("the step is empty, has unequal head counts, or is too large: send it in slices")
    # A step with arrays among its options shares a launch with no other.
    kind = appends, geometries[0].layout, options, q.dtype, q.shape[1], options.has_arrays and id(frame)
    return Step(works, geometries[0], options, step_rows(works), sum(work.q.shape[0] for work in works), kind)


def _step(core: "Core", frame: Frame) -> Frame:
    step = parse_step(core, frame)
    out, lse = core.step(step.works, step.options)
    return Frame({}, [out] if lse is None else [out, lse])


def _weights(core: "Core", frame: Frame) -> Frame:
    step, lse, top = _parse_step(core, frame), frame.arrays[-1], frame.header.get("top")
    start, stop = (token_count(key, frame.header.get(key)) for key in ("start", "stop"))
    if lse.shape != step.works[0].q.shape[:2] or lse.dtype != np.float32:
        raise InvalidRequest("the last array must be the float32 lse of these queries")
    if lse.size * (stop - start) > STEP_WEIGHTS:
        raise InvalidRequest(f"one frame carries at most {STEP_WEIGHTS} weights")
    top = None if top is None else checks.integer("top", top, 1, MAX_TOKENS)
    return Frame({}, list(core.weights(step.works[0], step.options, HostTensor(lse, lse), start, stop, top)))


def _create(core: "Core", frame: Frame) -> Frame:
    fields = _map(frame.header, "geometry")
    checks.known_keywords("geometry field", fields, Geometry.__dataclass_fields__)
    name, metadata = optional_name(frame.header.get("name")), checked_text(frame.header.get("metadata", "{}"))
    return Frame({"sequence": core.create(Geometry.parse(**fields), name, metadata)}, [])


def handle_frame(handle: Handle) -> Frame:
    return Frame({"sequence": handle.number, "geometry": handle.geometry.as_dict(), "metadata": handle.metadata}, [])


def _open(core: "Core", frame: Frame) -> Frame:
    return handle_frame(core.open(checks.name(frame.header.get("name"))))


def _save(core: "Core", frame: Frame) -> None:
    core.begin_transfer(core.saving(frame.header["sequences"][0], checks.snapshot_name(frame.header.get("snapshot"))))


def _load(core: "Core", frame: Frame) -> None:
    snapshot, name = checks.snapshot_name(frame.header.get("snapshot")), optional_name(frame.header.get("name"))
    core.begin_transfer(core.storage.load(snapshot, name))


def _advance(core: "Core", frame: Frame) -> Frame:
    done, result = core.advance_transfer(0)
    return Frame({"done": done, "result": result}, [])


def _fork(core: "Core", frame: Frame) -> Frame:
    header = frame.header
    length, name = optional_count("length", header.get("length")), optional_name(header.get("name"))
    metadata = None if header.get("metadata") is None else checked_text(header["metadata"])
    replace = checks.flag("replace", header.get("replace", False))
    return Frame({"sequence": core.fork(header["sequences"][0], length, name, metadata, replace)}, [])


def _length(core: "Core", frame: Frame) -> Frame:
    return Frame({"length": core.length(*_target(core, frame.header)[:2])}, [])


def _read(core: "Core", frame: Frame) -> Frame:
    sequence, layer, geometry = _target(core, frame.header)
    start, stop = (token_count(key, frame.header.get(key)) for key in ("start", "stop"))
    _check_chunk(stop - start, geometry)
    return Frame({}, list(core.read(sequence, layer, start, stop)))


def _truncate(core: "Core", frame: Frame) -> None:
    core.truncate(frame.header["sequences"][0], token_count("length", frame.header.get("length")))


def _reserve(core: "Core", frame: Frame) -> None:
    core.reserve(frame.header["sequences"][0], token_count("tokens", frame.header.get("tokens")))


def _append(core: "Core", frame: Frame) -> None:
    sequence, layer, geometry = _target(core, frame.header)
    core.append(sequence, layer, *_tokens(geometry, frame.arrays), optional_count("at", frame.header.get("at")))


def _begin(core: "Core", frame: Frame) -> None:
    header, sequences = frame.header, frame.header["sequences"]
    geometries = [core.catalog.get(sequence).geometry for sequence in sequences]
    check_batch(sequences, geometries)
    layers = [geometry.check_layer(header.get("layer")) for geometry in geometries]
    tokens = [token_count("tokens", count) for count in _list(header, "tokens", len(sequences))]
    core.begin(sequences, layers[0], tokens, [optional_count("at", at) for at in _list(header, "at", len(sequences))])


def _fill(core: "Core", frame: Frame) -> None:
    sequence, layer, geometry = _target(core, frame.header)
    core.fill(sequence, layer, *_tokens(geometry, frame.arrays))


def _end(core: "Core", frame: Frame) -> None:
    core.end(frame.header["sequences"], frame.header["layer"], frame.header["commit"])


class Command(NamedTuple):
    run: Callable[["Core", Frame], Frame | None]
    fields: tuple[str, ...] = ()
    batched: bool = False  # may name more than one sequence
    arrays: int = 0  # per sequence
    writes: bool = False  # has to wait for another client's upload
    collective: bool = True  # else rank 0 answers alone
    transfers: bool = False  # only begins a `Transfer`, which `advance` takes further


COMMANDS = {
    "create": Command(_create, ("geometry", "name", "metadata")),
    "open": Command(_open, ("name",), collective=False),
    "names": Command(lambda core, _: Frame({"names": core.names()}, []), collective=False),
    "stats": Command(lambda core, _: Frame({"stats": core.stats()}, [])),
    "describe": Command(lambda core, _: Frame({"named": core.catalog.describe()}, []), collective=False),
    "save": Command(_save, ("sequences", "snapshot"), transfers=True),
    "load": Command(_load, ("snapshot", "name"), transfers=True),
    "length": Command(_length, ("sequences", "layer"), collective=False),
    "read": Command(_read, ("sequences", "layer", "start", "stop")),
    "fork": Command(_fork, ("sequences", "length", "name", "metadata", "replace")),
    "truncate": Command(_truncate, ("sequences", "length"), writes=True),
    "reserve": Command(_reserve, ("sequences", "tokens"), writes=True),
    "free": Command(lambda core, frame: core.free(frame.header["sequences"][0]), ("sequences",), writes=True),
    "append": Command(_append, ("sequences", "layer", "at"), arrays=2, writes=True),
    "attend": Command(_step, ("sequences", "works", "options"), batched=True, arrays=1),
    "decode": Command(_step, ("sequences", "works", "options"), batched=True, arrays=3, writes=True),
    "weights": Command(_weights, ("sequences", "works", "options", "start", "stop", "top"), arrays=2),
    "begin": Command(_begin, ("sequences", "layer", "tokens", "at"), batched=True, writes=True),
    "fill": Command(_fill, ("sequences", "layer"), arrays=2),
    "end": Command(_end, ("sequences", "layer", "commit"), batched=True),
    "stop": Command(lambda core, frame: None, ("checkpoint",)),
}
# Rank 0 may also send these to the others.
ALL_COMMANDS = COMMANDS | {
    "checkpoint": Command(lambda core, _: core.begin_transfer(core.checkpointing())),
    "advance": Command(_advance),
}


def command_for(frame: Frame) -> Command:
    """Checks what all requests have in common."""
    header = frame.header
    if checks.nests_deeper(header, MAX_NESTING):
        raise InvalidRequest(f"a request's header may nest at most {MAX_NESTING} deep")
    command = COMMANDS[checks.choice("op", header.get("op"), COMMANDS)]
    checks.known_keywords("field", header, ("op", *command.fields))
    sequences = header.get("sequences", [])
    if "sequences" in command.fields and not (
        type(sequences) is list
        and (len(sequences) == 1 or (command.batched and sequences))
        and all(type(sequence) is int for sequence in sequences)
    ):
        raise InvalidRequest(f"sequences must list {'one or more sequences' if command.batched else 'one sequence'}")
    spare = len(frame.arrays) - command.arrays * len(sequences)
    if spare < 0 or (spare and "options" not in header):
        raise InvalidRequest(f"{header['op']} takes {command.arrays} arrays per sequence")
    return command


def execute(core: "Core", frame: Frame) -> Frame:
    """Runs a frame that has passed `command_for`."""
    return ALL_COMMANDS[frame.header["op"]].run(core, frame) or Frame({}, [])
