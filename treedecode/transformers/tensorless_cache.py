"""Kinds of transformers `Cache` that hold no keys and values. Our attention function stores those."""

from typing import Any

from transformers.cache_utils import Cache, CacheLayerMixin

from . import attention


class TensorlessCache(Cache):
    is_latent = False
    layers: list[Any]

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *_: Any, **__: Any) -> tuple[Any, Any]:
        """This stores nothing, because attention stores the keys in the same step that reads them."""
        attention.begin_layer(layer_idx, (key_states, value_states) if self.is_latent else None)
        if self.is_latent:  # The model expands these for all heads, which attention then ignores.
            return key_states[:, :, -1:], value_states[:, :, -1:]
        return key_states, value_states

    def get_mask_sizes(self, query_length: int, layer_idx: int | None = None) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def activate_past_recording(self, **_: Any) -> None:
        """`crop` needs no record of past states."""


class FixedLengthCache(TensorlessCache):
    """Makes the model act as if `length` tokens were cached, for calls that must not change a real cache."""

    def __init__(self, layers: list[Any], length: int = 0, is_latent: bool = False) -> None:
        super().__init__(layers=layers)
        self._length, self.is_latent = length, is_latent

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length


class EmptyLayer(CacheLayerMixin):
    """transformers looks at a cache's layers to learn what kind it is. These layers do nothing else."""

    is_croppable, is_sliding, supports_early_init = True, False, False

    def get_max_length(self) -> int:
        return -1

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a layer of a sharded cache holds nothing: use the cache's own methods")

    lazy_initialization = update = get_mask_sizes = get_seq_length = _refuse
