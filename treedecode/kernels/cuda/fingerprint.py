"""Launches fingerprint.cu."""

import functools
import struct
import threading

import cupy

from .compiler import SOURCES
from .launch import Kernel, current_gpu

PARAMETERS = struct.Struct("5Q2q")
BLOCKS, WARPS = 1024, 8
_launching = threading.Lock()  # Threads share a kernel's parameters.


@functools.cache
def _kernel(device: int, element_bytes: int) -> Kernel:
    defines = {"ELEMENT_BYTES": element_bytes}
    return Kernel(current_gpu(), SOURCES / "fingerprint.cu", "fingerprint", defines, PARAMETERS.size)


def launch(device: int, stream: int, element_bytes: int, fields: tuple[int, ...]) -> None:
    """`fields` are the members of the kernel's `Parameters`."""
    with _launching, cupy.cuda.Device(device):
        cupy.cuda.runtime.setDevice(device)  # A new thread has no context until this call.
        kernel = _kernel(device, element_bytes)
        PARAMETERS.pack_into(kernel.parameters, 0, *fields)
        kernel.launch(stream, (BLOCKS, 1, 1), 32 * WARPS)
