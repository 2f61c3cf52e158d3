"""Exact attention over KV caches too large for one device."""

from .api.sequence import Sequence
from .api.store import Store
from .engine.engine import Engine
from .errors import AlreadyExists, CacheFull, Error, InvalidRequest, NotFound, SnapshotError, Unauthorized, Unavailable
from .patterns import bigbird_blocks, draft_tree
from .service.client import Client, connect
from .service.spawn import spawn
from .version import __version__

__all__ = [
    "AlreadyExists",
    "CacheFull",
    "Client",
    "Engine",
    "Error",
    "InvalidRequest",
    "NotFound",
    "Sequence",
    "SnapshotError",
    "Store",
    "Unauthorized",
    "Unavailable",
    "__version__",
    "bigbird_blocks",
    "connect",
    "draft_tree",
    "spawn",
]
