"""Frames: a fixed prefix, a msgpack header, and raw array bytes."""

import math
import struct
import threading
from typing import Any, NamedTuple

import msgpack
import numpy as np

from ...errors import Error
from ...kernels import abi

VERSION = 1
MAGIC = b"TREE"
PREFIX = struct.Struct("<4sIQ")  # It holds the magic and the sizes of the header and the payload.
ALIGNMENT = 16
CACHED_FRAMES, CACHED_HEADER_BYTES = 256, 1 << 10  # That is enough for a frame per layer of any model.
SMALL_BYTES = 1 << 16  # Below this size, copying is cheaper than another system call.


WIRE_DTYPES = {name: abi.NUMPY_DTYPES[name] for name in ("float32", "float16", "bfloat16")}
WIRE_DTYPES |= {name: np.dtype(name) for name in ("bool", "int32")}
WIRE_NAMES = {dtype: name for name, dtype in WIRE_DTYPES.items()}

Header = dict[str, Any]
Part = bytes | memoryview


class Limits(NamedTuple):
    frame_bytes: int
    header_bytes: int


HELLO = Limits(1 << 10, 1 << 10)
REQUEST = Limits(16 << 20, 256 << 10)
RELAYED = Limits(17 << 20, 1 << 20)  # A header can grow when it is packed again.
REPLY = Limits(64 << 20, 64 << 20)  # The list of names can be long.


class ProtocolError(Exception):
    """The bytes are not a valid frame, so the connection cannot go on."""


class Frame:
    __slots__ = ("arrays", "header", "request")

    def __init__(self, header: Header, arrays: list[np.ndarray]) -> None:
        self.header, self.arrays = header, arrays
        self.request: Any = None  # The receiver keeps the checked request here, because frames are reused.


def error_frame(error: Error) -> Frame:
    return Frame({"error": type(error).__name__, "message": str(error)}, [])


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.pack = msgpack.Packer().pack  # Making a packer takes ten times as long as using it.


_thread = _PerThread()


def _aligned(size: int) -> int:
    return (size + ALIGNMENT - 1) & -ALIGNMENT


def encode(frame: Frame) -> list[Part]:
    """Returns the frame's bytes, in one part if it is small."""
    parts: list[Any] = [b"", b"", b""]
    payload_bytes, described = 0, []
    for array in frame.arrays:
        size = array.nbytes
        parts.append(array.tobytes() if size < SMALL_BYTES else np.ascontiguousarray(array).view(np.uint8).ravel().data)
        if size % ALIGNMENT:
            parts.append(bytes(-size % ALIGNMENT))
        payload_bytes += size + -size % ALIGNMENT
        described.append((WIRE_NAMES[array.dtype], array.shape))
    packed = _thread.pack({**frame.header, "arrays": described} if described else frame.header)
    parts[:3] = PREFIX.pack(MAGIC, len(packed), payload_bytes), packed, bytes(-len(packed) % ALIGNMENT)
    return [b"".join(parts)] if payload_bytes < 4 * SMALL_BYTES else [b"".join(parts[:3]), *parts[3:]]


def frame_size(prefix: Any, limits: Limits) -> int:
    magic, header_bytes, payload_bytes = PREFIX.unpack_from(prefix)
    if magic != MAGIC:
        raise ProtocolError("the bytes are not a treedecode frame")
    size = PREFIX.size + _aligned(header_bytes) + payload_bytes
    if size > limits.frame_bytes:
        raise ProtocolError(f"a frame of {size} bytes is above the limit of {limits.frame_bytes}")
    if header_bytes > limits.header_bytes:
        raise ProtocolError(f"a header of {header_bytes} bytes is above the limit of {limits.header_bytes}")
    return size


def _unpack(packed: memoryview) -> Any:
    if len(packed) > CACHED_HEADER_BYTES:
        # msgpack allocates a list by its declared length, so a dry run first checks that the entries are there.
        dry_run = msgpack.Unpacker(max_buffer_size=len(packed))
        dry_run.feed(packed)
        dry_run.skip()
    return msgpack.unpackb(packed, object_pairs_hook=_map_without_repeats)


def _map_without_repeats(pairs: list[tuple[Any, Any]]) -> Header:
    if len(entries := dict(pairs)) < len(pairs):
        raise ValueError("a map holds the same key twice")
    return entries


def decode(buffer: memoryview) -> Frame:
    """`buffer` is one whole frame, and the arrays are views of it."""
    header_bytes = PREFIX.unpack_from(buffer)[1]
    try:
        header = _unpack(buffer[PREFIX.size : PREFIX.size + header_bytes])
        if type(header) is not dict or type(described := header.pop("arrays", [])) is not list:
            raise TypeError("it must be a map, and its arrays a list")
        offset, arrays = PREFIX.size + _aligned(header_bytes), []
        for name, shape in described:
            if type(shape) is not list or any(type(size) is not int for size in shape):
                raise TypeError("an array's shape must be a list of integers")
            if not 0 < len(shape) <= 3 or min(shape) < 0 or math.prod(shape) > len(buffer):
                raise ValueError("an array's shape is out of range")
            arrays.append(np.ndarray(shape, WIRE_DTYPES[name], buffer, offset))
            offset += _aligned(arrays[-1].nbytes)
    except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
        raise ProtocolError(f"the frame's header is malformed ({type(error).__name__}: {str(error)[:80]!r})") from error
    if offset != len(buffer):
        raise ProtocolError("the frame's arrays do not add up to its payload")
    return Frame(header, arrays)


class FrameCache:
    """Decodes the frames that arrive, one after another, at the start of one buffer.

    A decoding loop sends the same few headers over and over, so each header is decoded only once. Its `Frame` is
    then reused, which works because the arrays are views of the buffer.
    """

    def __init__(self, buffer: memoryview) -> None:
        self._buffer, self.header_bytes = buffer, 0
        self._frames: dict[bytes, tuple[Frame, int]] = {}

    def frame(self, limits: Limits, received: int | None = None) -> Frame | None:
        """If `received` is given, returns None unless the frame has exactly that many bytes."""
        key = self._buffer[: PREFIX.size + min(PREFIX.unpack_from(self._buffer)[1], CACHED_HEADER_BYTES)].tobytes()
        frame, size = self._frames.get(key) or (None, frame_size(self._buffer, limits))
        if received is not None and received != size:
            return None
        if frame is None:
            frame = decode(self._buffer[:size])
            if len(self._frames) == CACHED_FRAMES:
                self.clear()
            if len(key) < PREFIX.size + CACHED_HEADER_BYTES:
                self._frames[key] = frame, size
                self.header_bytes += len(key)
        return frame

    def clear(self) -> None:
        self._frames, self.header_bytes = {}, 0
