"""Runs a mixture's experts on the fused step's kernels. Stock code would first copy each chosen expert's weights."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from transformers.integrations import moe

from ...kernels.product import GATED, RESIDUAL, Operands, ProductShape
from ...models.fused import dtype_code
from ...models.recognition import MOST_ROW_BYTES
from .stock import Shortcut, is_silu, suits_product


def shortcuts(model: Any) -> Iterator[Shortcut]:
    for module in filter(_is_plain, model.modules()):
        yield Shortcut(module, "forward", functools.partial(_forward, module))


def _is_plain(experts: Any) -> bool:
    """Transformers marks the experts that it can run in several ways with their layout."""
    if not getattr(experts, "is_concatenated", False) or experts.is_transposed or "forward" in vars(experts):
        return False
    weights = dict(experts.named_parameters())
    return (
        weights.keys() == {"gate_up_proj", "down_proj"}
        and all(map(suits_product, weights.values()))
        and getattr(type(experts), "_apply_gate", None) is moe._default_apply_gate
        and is_silu(getattr(experts, "act_fn", None))
        and not getattr(experts, "has_post_expert_norm", False)
        and not getattr(experts, "_is_expert_parallel", False)  # Its router names experts that lie on other ranks.
    )


def _forward(experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    from ...kernels.cuda.product import model_kernels

    gate_up, down, (tokens, top_k) = experts.gate_up_proj, experts.down_proj, top_k_index.shape
    (_, size, inner), x = down.shape, hidden_states.contiguous()
    if not x.dtype == gate_up.dtype == down.dtype or max(size, top_k * inner) * x.itemsize > MOST_ROW_BYTES:
        return type(experts).forward(experts, hidden_states, top_k_index, top_k_weights)
    routes = x.new_empty((tokens, top_k, 2), dtype=torch.float32)
    routes.view(torch.int32)[..., 0], routes[..., 1] = top_k_index, top_k_weights
    gated, out, dtype = x.new_empty(tokens, top_k * inner), torch.empty_like(x), dtype_code(x)
    kernels, stream = model_kernels(x.device.index), torch.cuda.current_stream().cuda_stream
    matrices = (gate_up.data_ptr(), gate_up[:, inner:].data_ptr()), (0,), (inner, inner)
    operands = Operands(*matrices, x.data_ptr(), size, gated.data_ptr(), inner, dtype, routes=routes.data_ptr())
    kernels.product(stream, ProductShape(GATED, dtype, size, tokens, top_k=top_k), operands)
    matrix = (down.data_ptr(),), (0,), (size,)
    operands = Operands(*matrix, gated.data_ptr(), top_k * inner, out.data_ptr(), size, dtype, routes=routes.data_ptr())
    kernels.product(stream, ProductShape(RESIDUAL, dtype, top_k * inner, tokens, top_k=top_k), operands)
    return out
