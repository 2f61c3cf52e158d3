"""Hugging Face models over the sharded cache. Needs the extra `transformers`."""

from .patch import attach
from .cache import ShardedCache
from .document import Document

__all__ = ["Document", "ShardedCache", "attach"]
