"""The `Driver` that does the work."""

import os
import socket
from typing import Any

from ..kernels.abi import BLOCK_BYTES
from .operations.attention import Attention
from .operations.marks import Marks
from .operations.partitions import Partitions
from .operations.plans import Plans
from .operations.sequences import Sequences
from .operations.transfers import Transfers
from .operations.uploads import Uploads
from .rank import operation


class Core(Sequences, Marks, Uploads, Attention, Plans, Partitions, Transfers):
    _closed = False

    @operation
    def stats(self) -> dict[str, Any]:
        topology, pool = self.topology, self.pool
        mine = {
            "rank": topology.rank,
            "node": topology.node_of[topology.rank],
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "device": self.backend.device,
            "description": self.backend.description,
            "head_group": self.mesh.head_group,
            "used_bytes": (pool.capacity - pool.free_blocks) * BLOCK_BYTES,
            "capacity_bytes": pool.capacity * BLOCK_BYTES,
            "sent_bytes": self.groups.sent_bytes,
        }
        path, reason = self.backend.combine_path
        job = {"nodes": topology.nodes, "combine": path, "combine_reason": reason}
        return {"ranks": topology.gather(mine), "sequences": len(self.catalog.records), **job}

    def close(self) -> None:
        try:
            if not self.lost and self.storage.wants_checkpoint:
                self.run_transfer(self.checkpointing())
        finally:
            self.shut_down()

    def shut_down(self) -> None:
        """Closes without a checkpoint, for which every rank would have to be here."""
        if self._closed:
            return
        self._closed, was_lost, self.lost = True, self.lost, "the engine is closed"
        self.abandon_transfer()
        if self.side_transfer:
            self.side_transfer.abandon()
        self.storage.close()
        self.catalog.clear()
        self.captured.entries.clear()
        self.backend.close()
        self.groups.faults.leave()
        if not was_lost:  # Otherwise a collective may still be pending.
            self.groups.close()
