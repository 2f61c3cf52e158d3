"""Exact attention over KV caches too large for one device."""

import importlib
from types import ModuleType

from .api.sequence import Sequence
from .api.store import Store
from .engine.engine import Engine
from .engine.planned_step import PlannedStep
from .errors import AlreadyExists, CacheFull, Error, InvalidRequest, NotFound, SnapshotError, Unauthorized, Unavailable
from .layer import MultiHeadAttention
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
    "MultiHeadAttention",
    "NotFound",
    "PlannedStep",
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


def __getattr__(name: str) -> ModuleType:
    """`treedecode.transformers` loads torch, so it is imported only when asked for."""
    if name != "transformers":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(".transformers", __name__)
