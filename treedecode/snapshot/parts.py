"""Reads and writes parts. A part is a safetensors file that holds some pages of one layer.

It is streamed with plain reads and writes, because the library holds whole files in memory, or maps them, which turns
a disk error into a crash. Each page has a checksum, so that a rank can read and check only its own.
"""

import contextlib
import json
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from ..cache.pages import Pages
from ..errors import SnapshotError
from ..kernels.abi import PAGE_TOKENS
from ..kernels.layout import Layout

DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int8": "I8", "float8_e4m3": "F8_E4M3"}
CHECKSUM = np.dtype("<u8")
SYNC_BYTES = 1 << 28  # Syncing this often keeps each wait for the disk short.


def _header(layout: Layout, pages: range) -> tuple[bytes, dict[str, int]]:
    """Returns the file's header and each tensor's offset in the file. The offset "end" is the file's size."""
    shapes = {"checksums": ("U64", CHECKSUM.itemsize, [len(pages)])}
    for name, size in layout.row_bytes.items():
        dtype, item = ("F32", 4) if name == "scales" else (DTYPES[layout.dtype], layout.item_bytes)
        shapes[name] = dtype, item, [len(pages), PAGE_TOKENS, layout.kv_heads, size // item]
    header: dict[str, object] = {"__metadata__": {"first_page": str(pages.start), "page_step": str(pages.step)}}
    offsets, end = {}, 0
    for name, (dtype, item, shape) in shapes.items():
        offsets[name], end = end, end + item * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offsets[name], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = struct.pack("<Q", len(text)) + text
    return head, {name: len(head) + offset for name, offset in (offsets | {"end": end}).items()}


def _page_checksum(pages: Pages, index: int) -> int:
    digest = xxhash.xxh3_64()
    for tensor in pages.values():
        digest.update(tensor[index].data)
    return digest.intdigest()


def write_part(path: Path, layout: Layout, pages: range, chunks: Iterator[Pages]) -> str:
    """Writes and syncs the part, and returns its checksum."""
    head, offsets = _header(layout, pages)
    checksums: list[int] = []
    unsynced = 0
    with path.open("xb") as file:
        for chunk in chunks:
            checksums += [_page_checksum(chunk, index) for index in range(len(chunk["k"]))]
            for name, tensor in chunk.items():
                file.seek(offsets[name])
                offsets[name] += file.write(tensor.data)
                unsynced += tensor.nbytes
            if unsynced >= SYNC_BYTES:
                unsynced = 0
                os.fdatasync(file)
        head += np.array(checksums, CHECKSUM).tobytes()
        file.seek(0)
        file.write(head)
        file.flush()
        os.fsync(file)
    return xxhash.xxh3_64_hexdigest(head)


class PartReader(contextlib.AbstractContextManager["PartReader"]):
    def __init__(self, path: Path, layout: Layout, pages: range, checksum: str) -> None:
        self._path, self._pages = path, pages
        head, self._offsets = _header(layout, pages)
        try:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a named pipe would otherwise hang.
        except FileNotFoundError:
            raise SnapshotError(f"the part {path} is missing: copy a snapshot's whole directory") from None
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            os.set_blocking(self._descriptor, True)  # Lustre would otherwise fail reads that have to wait.
            if (size := os.fstat(self._descriptor).st_size) != self._offsets["end"]:
                raise self._damaged(f"it has {size} bytes and should have {self._offsets['end']}")
            found = os.pread(self._descriptor, len(head) + len(pages) * CHECKSUM.itemsize, 0)
            if not found.startswith(head) or xxhash.xxh3_64_hexdigest(found) != checksum:
                raise self._damaged("its header does not match the manifest")
            on_failure.pop_all()
        self._checksums = np.frombuffer(found, CHECKSUM, offset=len(head))

    def read(self, page: int, into: Pages, index: int) -> None:
        slot = self._pages.index(page)
        for name, tensor in into.items():
            target = tensor[index]
            os.preadv(self._descriptor, [target.data], self._offsets[name] + slot * target.nbytes)
        if _page_checksum(into, index) != self._checksums[slot]:
            raise self._damaged(f"the checksum of page {page} does not match")

    def _damaged(self, reason: str) -> SnapshotError:
        return SnapshotError(f"the part {self._path} is damaged ({reason}): use a good copy")

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)
