"""Kinds of transformers `Cache` that hold no tensors. Our attention function stores the keys and values."""

from typing import Any

from transformers.cache_utils import Cache, CacheLayerMixin

from . import attention


class TensorlessCache(Cache):
    def __init__(self, layers: int) -> None:
        super().__init__(layers=[_Layer() for _ in range(layers)])

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *_: Any, **__: Any) -> tuple[Any, Any]:
        """This stores nothing, because attention stores the keys in the same step that reads them."""
        attention.begin_layer(layer_idx)
        return key_states, value_states

    def get_mask_sizes(self, query_length: int, layer_idx: int | None = None) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0


class FixedLengthCache(TensorlessCache):
    """Makes the model act as if `length` tokens were cached, for trial calls that must not change a real cache."""

    def __init__(self, layers: int, length: int = 0) -> None:
        super().__init__(layers)
        self._length = length

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length


class _Layer(CacheLayerMixin):
    """transformers looks at a cache's layers to learn what kind it is. These layers do nothing else."""

    is_croppable, is_sliding, supports_early_init = True, False, False

    def get_max_length(self) -> int:
        return -1

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a layer of a sharded cache holds nothing: use the cache's own methods")

    lazy_initialization = update = get_mask_sizes = get_seq_length = _refuse
