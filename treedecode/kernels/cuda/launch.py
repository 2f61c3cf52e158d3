"""Launches through the CUDA driver, because CuPy has no dependent launch and costs more host time."""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Iterator
from ctypes import byref, c_int, c_void_p
from pathlib import Path
from typing import Any

import cupy

from .compiler import compile_source
from .variants import Gpu, Grid

CONFIG = struct.Struct("7IQQI0Q")  # CUlaunchConfig
START_EARLY = ctypes.create_string_buffer(struct.pack("i4xi60x", 6, 1))  # PROGRAMMATIC_STREAM_SERIALIZATION
MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
CAPTURE_MODE_RELAXED = 2


def current_gpu() -> Gpu:
    device = cupy.cuda.Device()
    limits = device.attributes
    return Gpu(int(device.compute_capability), limits["MultiProcessorCount"], limits["MaxSharedMemoryPerBlockOptin"])


@functools.cache
def driver() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    library.cuLaunchHostFunc.argtypes = [c_void_p] * 3
    return library


def check(status: int) -> None:
    if status:
        raise cupy.cuda.driver.CUDADriverError(status)


def call_on_host(stream: int, function: int, argument: int) -> None:
    """Queues a C function behind the stream's work. The call can be captured in a CUDA graph."""
    check(driver().cuLaunchHostFunc(stream, function, argument))


@contextlib.contextmanager
def beside_capture() -> Iterator[None]:
    """Permits allocating and loading while some stream is being captured."""
    mode = c_int(CAPTURE_MODE_RELAXED)
    check(driver().cuThreadExchangeStreamCaptureMode(byref(mode)))
    try:
        yield
    finally:
        check(driver().cuThreadExchangeStreamCaptureMode(byref(mode)))


@functools.cache
def _module(device: int, cubin: bytes) -> cupy.cuda.Module:
    """Loads a module once per device. It is never unloaded, since that would invalidate a capture in progress."""
    module = cupy.cuda.Module()
    module.load(cubin)
    return module


class Kernel:
    """A kernel that takes one structure. Fill `parameters`, then `launch`."""

    def __init__(
        self, gpu: Gpu, source: Path, name: str, defines: dict[str, int], parameter_bytes: int, shared_bytes: int = 0
    ) -> None:
        cubin = compile_source(source, gpu.arch, defines)
        with beside_capture():
            self._function = c_void_p(_module(cupy.cuda.runtime.getDevice(), cubin).get_function(name).ptr)
            check(driver().cuFuncSetAttribute(self._function, MAX_DYNAMIC_SHARED_BYTES, shared_bytes))
        self.parameters: Any = ctypes.create_string_buffer(parameter_bytes)
        self._arguments = (c_void_p * 1)(ctypes.addressof(self.parameters))
        self._config: Any = ctypes.create_string_buffer(CONFIG.size)
        self._shared_bytes, self._can_start_early = shared_bytes, gpu.arch >= 90
        self._launch = driver().cuLaunchKernelEx
        self._configured: tuple[Any, ...] = ()

    def launch(self, stream: int, grid: Grid, threads: int, start_early: bool = False) -> None:
        """With `start_early` the kernel must call wait_for_previous_kernel()."""
        if (stream, grid, threads, start_early) != self._configured:
            self._configured = stream, grid, threads, start_early
            attributes = ctypes.addressof(START_EARLY), start_early and self._can_start_early
            CONFIG.pack_into(self._config, 0, *grid, threads, 1, 1, self._shared_bytes, stream, *attributes)
        check(self._launch(self._config, self._function, self._arguments, None))
