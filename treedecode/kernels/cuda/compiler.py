"""Compiles kernel variants with NVRTC, and keeps the results on disk. Needs no GPU."""

import functools
import hashlib
import logging
import os
import tempfile
from pathlib import Path

from cupy.cuda import nvrtc

log = logging.getLogger(__name__)
SOURCES = Path(__file__).parent


def cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "treedecode")
    return Path(os.environ.get("TREEDECODE_KERNEL_CACHE") or default)


@functools.cache
def _headers() -> dict[bytes, bytes]:
    paths = sorted([*SOURCES.glob("*.cuh"), *SOURCES.parent.glob("*.h")])
    return {path.name.encode(): path.read_bytes() for path in paths}


def compile_source(source: Path, arch: int, defines: dict[str, int]) -> bytes:
    """Returns a cubin for `sm_<arch>`, from the disk cache if it is there."""
    text, headers = source.read_text(), _headers()
    options = [
        f"-arch=sm_{arch}{'a' if arch == 90 else ''}",  # Only sm_90a has wgmma.
        "-std=c++17",
        "-default-device",
        "-lineinfo",
        *(f"-D{name}={value}" for name, value in defines.items()),
    ]
    digest = hashlib.sha256(repr((text, headers, options, nvrtc.getVersion())).encode()).hexdigest()
    path = cache_directory() / f"{source.stem}-{digest[:32]}.cubin"
    try:
        return path.read_bytes()
    except OSError:
        pass
    program = nvrtc.createProgram(text, source.name, list(headers.values()), list(headers))
    try:
        nvrtc.compileProgram(program, options)
        cubin = nvrtc.getCUBIN(program) + b"\0"  # CuPy drops the last byte, as if it ended a string.
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"cannot compile {source.name} with {options}:\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)
    _write_to_cache(path, cubin)
    return cubin


def _write_to_cache(path: Path, cubin: bytes) -> None:
    """Writes the file by an atomic rename, because several ranks may write it at once."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(cubin)
        os.replace(file.name, path)
    except OSError as error:
        _warn_uncached(path.parent, error.strerror)


@functools.cache
def _warn_uncached(directory: Path, reason: str) -> None:
    log.warning("compiled kernels cannot be kept in %s (%s): set TREEDECODE_KERNEL_CACHE", directory, reason)
