"""A GPU's fused step for more tokens than its products take. cuBLAS multiplies, and small kernels do the rest."""

from typing import Any

import torch
from torch.nn.functional import linear, rms_norm

from ..kernels import abi
from .fused_gpu import GpuStep


def join_projections(model: Any) -> None:
    """Moves the weights that multiply the same input next to each other, so that one product does for all.

    Graphs that were captured before hold the old addresses, and must not be replayed.
    """
    for layer in model.model.layers:
        for linears in filter(None, (_qkv(layer), _gate_and_up(layer.mlp))):
            for name in ("weight", "bias"):
                parts = [getattr(module, name) for module in linears]
                if parts[0] is not None and _joined(parts) is None:
                    views = torch.cat([part.data for part in parts]).split([len(part) for part in parts])
                    for part, view in zip(parts, views, strict=True):
                        part.data = view
        torch.cuda.empty_cache()


def _qkv(layer: Any) -> list[Any]:
    return [layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj]


def _gate_and_up(mlp: Any) -> list[Any]:
    return [] if hasattr(mlp, "experts") else [mlp.gate_proj, mlp.up_proj]


def _joined(parts: list[Any]) -> Any:
    """Returns one view of the tensors, or None if they do not follow each other in one allocation."""
    first, address = parts[0], parts[0].data_ptr()
    for part in parts:
        if (part.data_ptr(), part.untyped_storage().data_ptr()) != (address, first.untyped_storage().data_ptr()):
            return None
        address += part.nbytes
    return first.data.as_strided((sum(map(len, parts)), *first.shape[1:]), first.stride())


class GpuBatchStep(GpuStep):
    """It is fastest after `join_projections`. Experts keep the kernels of the smaller batches."""

    def _product(self, x: Any, norm: Any, linears: list[Any]) -> Any:
        x = rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)
        weights, biases = ([getattr(module, name, None) for module in linears] for name in ("weight", "bias"))
        weight, bias = _joined(weights), None if biases[0] is None else _joined(biases)
        if weight is None or (bias is None) != (biases[0] is None):
            return torch.cat([linear(x, *pair) for pair in zip(weights, biases, strict=True)], dim=1)
        return linear(x, weight, bias)

    def _plain_product(self, x: Any, norm: Any, module: Any, y: Any) -> None:
        y[:, : len(module.weight)] = self._product(x, norm, [module])

    def _project(self, hidden: Any, layer: Any, rotations: Any) -> list[Any]:
        dim, linears = layer.self_attn.head_dim, _qkv(layer)
        qkv = self._product(hidden, layer.input_layernorm, linears).unflatten(1, (-1, dim))
        heads = [len(module.weight) // dim for module in linears]
        self._norm_and_rotate(qkv, heads, layer.self_attn, rotations)
        return qkv.split(heads, dim=1)

    def _gated(self, hidden: Any, norm: Any, mlp: Any) -> Any:
        both = self._product(hidden, norm, _gate_and_up(mlp))
        gated = both.new_empty(self._tokens, both.shape[1] // 2)
        self._kernels.gate(self._stream, self._dtype, self._tokens, both.data_ptr(), gated.data_ptr(), gated.shape[1])
        return gated

    def _add_product(self, hidden: Any, module: Any, x: Any) -> None:
        x, group = x[:, : module.weight.shape[1]], self._group
        hidden.addmm_(x, module.weight.T, beta=0 if group and group.host.topology.rank else 1)
        if module.bias is not None:
            hidden += module.bias
        if group:
            address, size = hidden.data_ptr(), hidden.shape[1]
            addends = abi.Addends(address, self._dtype, self._tokens, 0, size)
            group.sum(self._stream, addends, (address, 0, self._dtype, size))
