"""The cache layers through which a hybrid model's recurrent mixers read and write their state."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionCacheLayerMixin, LinearAttentionLayer

from . import mamba_scan
from .tensorless_cache import EmptyLayer

State = list[Any]  # These are the tensors of all recurrent layers. The first axis of each is the batch.


class _RecurrentLayer(LinearAttentionLayer):
    is_compileable = False  # Otherwise `generate` may build a mask of queries by keys.

    def update_conv_state(self, conv_states: Any, state_idx: int = 0, *arguments: Any, **keywords: Any) -> Any:
        mamba_scan.go_on_from(self.recurrent_states[state_idx])  # The mixer's scan comes next.
        return super().update_conv_state(conv_states, state_idx, *arguments, **keywords)


def new_layers(config: Any) -> list[Any]:
    """Returns a layer for each of the model's, as it is before the first token."""
    stock = DynamicCache(config=config).layers if getattr(config, "layer_types", None) else []
    stock += [None] * (getattr(config, "num_hidden_layers", 1) - len(stock))
    return [
        _RecurrentLayer(layer.number_of_states) if isinstance(layer, LinearAttentionCacheLayerMixin) else EmptyLayer()
        for layer in stock
    ]


def _places(layers: list[Any]) -> list[tuple[dict[int, Any], int]]:
    recurrent = (layer for layer in layers if isinstance(layer, _RecurrentLayer))
    tables = (table for layer in recurrent for table in (layer.conv_states, layer.recurrent_states))
    return [(table, key) for table in tables for key, tensor in table.items() if tensor is not None]


def state_of(layers: list[Any]) -> State:
    return [table[key].detach() for table, key in _places(layers)]


def assign(targets: State, sources: State) -> None:
    """Most mixers work in place, and their tensors need no copy."""
    with torch.no_grad():
        for target, source in zip(targets, sources, strict=True):
            if target.data_ptr() != source.data_ptr():
                target.copy_(source)


class Recurrence:
    """Knows the form of a model's state from `used`, the layers of a trial call. Most models have no state."""

    def __init__(self, used: list[Any]) -> None:
        self._used, self._like = used, state_of(used)
        self.sizes: list[int] = [tensor[0].numel() for tensor in self._like]

    def __bool__(self) -> bool:
        return bool(self.sizes)

    @torch.inference_mode(False)  # Otherwise only calls in inference mode could update it.
    def zeros(self, rows: int) -> State:
        return [tensor.new_zeros((rows, *tensor.shape[1:])) for tensor in self._like]

    def spoilt_states(self) -> Iterator[State]:
        """Yields a state of NaN for the tensors of each shape, and zeros for the others."""
        for shape in dict.fromkeys(tensor.shape for tensor in self._like):
            yield [torch.full_like(tensor, torch.nan if tensor.shape == shape else 0) for tensor in self._like]

    def layers(self, state: State | None) -> list[Any]:
        """Returns layers that work on `state`, or else that have seen no token."""
        if not self:
            return self._used
        layers = [_twin(used, state is None) if isinstance(used, _RecurrentLayer) else used for used in self._used]
        for (table, key), tensor in zip(_places(layers), state or (), strict=True):
            table[key] = tensor.detach()
        return layers


def _twin(used: _RecurrentLayer, is_new: bool) -> _RecurrentLayer:
    if is_new:
        return _RecurrentLayer(used.number_of_states)
    twin = copy.copy(used)
    twin.__dict__ = {name: dict(value) if isinstance(value, dict) else value for name, value in vars(used).items()}
    return twin
