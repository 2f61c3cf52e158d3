"""Describes a model's attention mask by its rule, since a mask tensor would grow with the context."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.masking_utils import causal_mask_function

from ..errors import InvalidRequest


@dataclass(frozen=True)
class Mask:
    """The model passes this to its attention in place of a tensor."""

    window: int | None = None
    chunk: int | None = None  # A query sees only the keys with the same `position // chunk`.
    length: int = 0  # This counts the new tokens too.
    ndim = 4  # Some models prepare their mask twice, but pass a 4-D mask through unchanged.

    def __getitem__(self, _: Any) -> "Mask":
        """Models slice their mask where a layer needs only the last queries."""
        return self

    def options(self, queries: int, device: Any) -> dict[str, Any]:
        """Returns the options of `decode` that hide the same keys."""
        if not self.chunk:
            return {"window": self.window}
        seen = (self.length - 1) % self.chunk + 1
        if queries > seen:
            raise InvalidRequest(f"one call spans two chunks of its attention, which has chunks of {self.chunk}")
        if queries == 1 or seen == self.length:
            return {"window": seen}
        keys = min(seen + queries - 1, self.length)  # The windows of the earlier queries reach into the last chunk.
        return {"window": seen, "mask": (torch.arange(keys, device=device) >= keys - seen).expand(queries, -1)}


def chunk_size(config: Any) -> int | None:
    return config.attention_chunk_size if "chunked_attention" in (getattr(config, "layer_types", None) or ()) else None


@torch.compiler.disable
def describe_mask(
    *, q_length: int, q_offset: int, mask_function: Any, local_size: int | None = None, **keywords: Any
) -> Mask | None:
    """Returns None for an unsupported mask. Attention refuses it later, since models also make masks they never use."""
    if keywords.get("use_vmap"):
        return None
    is_chunked = local_size and local_size == chunk_size(keywords.get("config"))
    if mask_function is not causal_mask_function and q_length > 1:
        query = torch.arange(q_offset, q_offset + q_length, device=keywords.get("device"))
        rows, first = torch.arange(keywords["batch_size"], device=query.device)[:, None], torch.zeros_like(query)
        if local_size:
            first = query - query % local_size if is_chunked else (query - local_size + 1).clamp(min=0)
        edges = (first, True), (query, True), ((first - 1).clamp(min=0), first == 0)
        right = all((mask_function(rows, 0, query, key) == seen).all() for key, seen in edges)
        if not right or mask_function(rows, 0, query[:-1], query[1:]).any():
            return None
    return Mask(chunk=local_size, length=q_offset + q_length) if is_chunked else Mask(local_size)
