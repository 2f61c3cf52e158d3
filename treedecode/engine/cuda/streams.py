"""Keeps a GPU rank's work in one order, whichever streams its callers use."""

import sys
from typing import Any

import cupy
from cupy.cuda import runtime

from ...errors import InvalidRequest


class Streams:
    """Work goes to the current stream of the arrays' library. Calls without GPU arrays stay on the last one used."""

    def __init__(self, device: int) -> None:
        self._device = device
        self.own = cupy.cuda.Stream(non_blocking=True)
        self.side = cupy.cuda.Stream(non_blocking=True)  # This one takes uploads while another is being captured.
        self.capturing = False
        self.current: int = self.own.ptr
        self._last, self._last_owner = self.current, self.own  # the owner keeps a CuPy stream from being destroyed
        self._event = cupy.cuda.Event(disable_timing=True)

    def follow(self, is_torch: bool) -> bool:
        """Moves to the library's current stream, and returns whether that is being captured."""
        stream, owner = self._stream_of(is_torch)
        self.current = stream
        if _is_capturing(stream):
            return True
        if stream != self._last:
            if _is_capturing(self._last):
                raise InvalidRequest("the engine's last stream is being captured: end that before using another")
            runtime.eventRecord(self._event.ptr, self._last)
            runtime.streamWaitEvent(stream, self._event.ptr)
            self._last, self._last_owner = stream, owner
        return False

    def stay(self) -> bool:
        """For a call without GPU arrays. Returns whether its caller is in the middle of a capture."""
        self.current = self._last
        torch = sys.modules.get("torch")
        return (
            _is_capturing(self._stream_of(False)[0])
            or (self._last_owner is not self.own and _is_capturing(self._last))
            or (torch is not None and torch.cuda.is_initialized() and _is_capturing(self._stream_of(True)[0]))
        )

    def _stream_of(self, is_torch: bool) -> tuple[int, Any]:
        if is_torch:
            # What torch's own compiled code calls; `torch.cuda.current_stream` takes ten times as long.
            return sys.modules["torch"]._C._cuda_getCurrentRawStream(self._device), None
        stream = cupy.cuda.get_current_stream(self._device)
        return stream.ptr, stream


def _is_capturing(stream: int) -> bool:
    return stream != 0 and runtime.streamIsCapturing(stream)  # the default stream cannot be captured
