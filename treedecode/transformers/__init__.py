"""Hugging Face models over the sharded cache. This package needs the extra `transformers`."""

from .cache import ShardedCache
from .document import Document
from .patch import attach

__all__ = ["Document", "ShardedCache", "attach"]
