"""Hugging Face models over the sharded cache. This package needs the extra `transformers`."""

from ..questions.question import Answer
from .cache import ShardedCache
from .document import Document
from .patch import attach
from .sharded_loading import load

__all__ = ["Answer", "Document", "ShardedCache", "attach", "load"]
