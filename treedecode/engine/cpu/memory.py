"""A CPU rank's cache."""

import contextlib
import logging
import mmap

import numpy as np

from ...cache.pool import Table
from ...comm.topology import Topology
from ...errors import Unavailable
from ...kernels.abi import BLOCK_BYTES
from ...sizes import format_size
from .. import resources

log = logging.getLogger(__name__)


class HostMemory:
    def __init__(self, topology: Topology, wanted_bytes: int | None) -> None:
        free = min(topology.gather(resources.free_host_memory(), topology.host)) // topology.host.size
        if wanted_bytes and wanted_bytes > free:
            message = "cache_size is %s but only %s is free per rank: filling the cache may get the job killed"
            log.warning(message, format_size(wanted_bytes), format_size(free))
        self.is_default_size = not wanted_bytes
        self.capacity = (wanted_bytes or int(resources.MEMORY_SHARES["cpu"] * free)) // BLOCK_BYTES
        self.blocks = topology.together(self._reserve_blocks)
        self.address = self.blocks.ctypes.data

    def _reserve_blocks(self) -> np.ndarray:
        """This takes only address space. The system supplies pages as they are first written."""
        size = self.capacity * BLOCK_BYTES
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            message = f"cannot reserve a cache of {format_size(size)} ({error.strerror}): lower cache_size"
            raise Unavailable(message) from error
        with contextlib.suppress(OSError):  # Huge pages are only faster, and not every system has them.
            memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, np.uint8).reshape(-1, BLOCK_BYTES)

    def new_table(self, rows: int) -> Table:
        return Table(rows)

    def copy_block(self, source: int, target: int) -> None:
        self.blocks[target] = self.blocks[source]

    def read_blocks(self, blocks: np.ndarray) -> np.ndarray:
        return self.blocks[blocks]

    def write_blocks(self, blocks: np.ndarray, contents: np.ndarray) -> None:
        self.blocks[blocks, : contents.shape[1]] = contents

    def synchronize(self) -> None:
        return
