"""The protocol's operations. Each is a method marked `Remote`, whose signature gives its fields and their types."""

from types import NoneType, UnionType
from typing import Any, NamedTuple, Protocol, get_args, get_origin, get_type_hints

from ... import checks
from ...api.driver import Driver, Handle
from ...api.geometry import MAX_TOKENS, Geometry
from ...api.metadata import checked_text
from ...api.remote import Remote
from ...api.tensors import HostTensor
from ...errors import InvalidRequest
from .frames import Frame


class WorkEntry(NamedTuple):
    layer: int
    at: int | None
    later: int | None


class ServiceOperations(Protocol):
    """The requests that are not methods of `Driver`, or whose fields differ from the method's arguments."""

    @Remote(arrays=1, in_upload=True, defaults={"options": {}})
    def attend(self, sequences: list[int], works: list[WorkEntry], options: dict) -> tuple: ...
    @Remote(arrays=3, writes=True, defaults={"options": {}})
    def decode(self, sequences: list[int], works: list[WorkEntry], options: dict) -> tuple: ...
    @Remote(arrays=2, in_upload=True, large_reply=True, defaults={"options": {}})
    def weights(
        self, sequence: int, works: list[WorkEntry], options: dict, start: int, stop: int, top: int | None
    ) -> tuple: ...
    @Remote(collective=False, large_reply=True, reply_field="named")
    def describe(self) -> list: ...
    @Remote(defaults={"checkpoint": True})
    def stop(self, checkpoint: bool) -> None: ...


class RankOperations(Protocol):
    """The requests that only rank 0 may send, to the other ranks."""

    @Remote()
    def checkpoint(self) -> None: ...
    @Remote()
    def advance(self) -> tuple: ...
    @Remote(background=True)
    def open_document(self, name: str) -> Handle: ...


class Operation:
    """Turns a call into a frame and back. `sequence` travels as the list `sequences`, and `k` and `v` as arrays."""

    def __init__(self, method: Any) -> None:
        self.name: str = method.__name__
        self.traits: Remote = method.remote
        self.parameters = get_type_hints(method)
        self._result, self._reply_field = self.parameters.pop("return"), self.traits.reply_field or self.name
        self.fields = [
            "sequences" if name == "sequence" else name for name in self.parameters if name not in ("k", "v")
        ]

    def encode_request(self, **arguments: Any) -> Frame:
        if "sequence" in arguments:
            arguments["sequences"] = [arguments.pop("sequence")]
        if "geometry" in arguments:
            arguments["geometry"] = arguments["geometry"].as_dict()
        arrays = [arguments.pop(name) for name in ("k", "v") if name in arguments]
        return Frame({"op": self.name, **arguments}, arrays)

    def decode_request(self, frame: Frame) -> dict[str, Any]:
        """Returns the method's arguments, each checked against its annotation."""
        checks.known_keywords("field", frame.header, ("op", *self.fields))
        fields, batched = self.traits.defaults | frame.header, "sequences" in self.parameters
        sequences = fields.get("sequences", [])
        is_list = type(sequences) is list and all(type(sequence) is int for sequence in sequences)
        if "sequences" in self.fields and not (is_list and (sequences if batched else len(sequences) == 1)):
            raise InvalidRequest(f"sequences must list {'one or more sequences' if batched else 'one sequence'}")
        spare_arrays = len(frame.arrays) - self.traits.arrays * len(sequences)
        if spare_arrays < 0 or (spare_arrays and "options" not in frame.header):
            raise InvalidRequest(f"{self.name} takes {self.traits.arrays} arrays per sequence")
        checked = {name: HostTensor(array, array) for name, array in zip(("k", "v"), frame.arrays, strict=False)}
        checked |= {"sequences": sequences, "sequence": sequences and sequences[0]}
        return {
            name: checked[name] if name in checked else _check_field(name, hint, fields.get(name), len(sequences))
            for name, hint in self.parameters.items()
        }

    def encode_reply(self, result: Any) -> Frame:
        if isinstance(result, Handle):
            number, geometry, metadata = result
            return Frame({"sequence": number, "geometry": geometry.as_dict(), "metadata": metadata}, [])
        if isinstance(result, tuple):
            return Frame({}, list(result))
        return Frame({} if self._result is NoneType else {self._reply_field: result}, [])

    def decode_reply(self, reply: Frame) -> Any:
        if self._result is Handle:
            header = reply.header
            return Handle(header["sequence"], Geometry.from_dict(header["geometry"]), header["metadata"])
        return tuple(array.copy() for array in reply.arrays) or reply.header.get(self._reply_field)


def _operations_of(*interfaces: Any) -> dict[str, Operation]:
    methods = [method for interface in interfaces for method in vars(interface).values()]
    return {method.__name__: Operation(method) for method in methods if hasattr(method, "remote")}


OPERATIONS = _operations_of(Driver, ServiceOperations)
ALL_OPERATIONS = OPERATIONS | _operations_of(RankOperations)


def _check_field(name: str, hint: Any, value: Any, sequences: int) -> Any:
    """Checks a field against its annotation. A list must have one entry for each sequence."""
    if isinstance(hint, UnionType):
        return None if value is None else _check_field(name, get_args(hint)[0], value, sequences)
    if get_origin(hint) is list:
        if type(value) is not list or len(value) != sequences:
            raise InvalidRequest(f"{name} must be a list with one entry per sequence")
        return [_check_field(name, get_args(hint)[0], entry, sequences) for entry in value]
    if hint is WorkEntry:
        if type(value) is not list or len(value) != len(WorkEntry._fields):
            raise InvalidRequest("each entry of works must be [layer, at, later]")
        hints = WorkEntry.__annotations__.items()
        return WorkEntry(*(_check_field(*hint, entry, sequences) for hint, entry in zip(hints, value, strict=True)))
    if hint is int:
        return checks.integer(name, value, 1 if name == "top" else 0, MAX_TOKENS)
    if hint is bool:
        return checks.flag(name, value)
    if hint is str:
        return {"name": checks.name, "snapshot": checks.snapshot_name, "metadata": checked_text}[name](value)
    if type(value) is not dict:
        raise InvalidRequest(f"{name} must be a map")
    if hint is Geometry:
        checks.known_keywords("geometry field", value, Geometry.__dataclass_fields__)
        return Geometry.parse(**value)
    return value
