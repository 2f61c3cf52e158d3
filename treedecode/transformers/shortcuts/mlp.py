"""Runs a gated MLP for a few tokens in two of the fused step's kernels, where stock code takes six."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from ...kernels.product import GATED, PLAIN, Operands, ProductShape
from ...models.fused import dtype_code
from ...models.recognition import MOST_ROW_BYTES
from .stock import Shortcut, has_code_of, is_silu, suits_product


def shortcuts(model: Any) -> Iterator[Shortcut]:
    for mlp in model.modules():
        if has_code_of(mlp, LlamaMLP) and is_silu(mlp.act_fn) and all(map(_is_plain, _linears(mlp)[:2])):
            yield Shortcut(mlp, "forward", functools.partial(_forward, mlp))


def _linears(mlp: Any) -> tuple[Any, Any, Any]:
    return mlp.gate_proj, mlp.up_proj, mlp.down_proj


def _is_plain(linear: Any) -> bool:
    is_changed = linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear)
    if type(linear) is not torch.nn.Linear or is_changed or linear.bias is not None:
        return False
    return suits_product(linear.weight) and 0 < linear.weight.shape[1] * linear.weight.itemsize <= MOST_ROW_BYTES


def _forward(mlp: Any, x: Any) -> Any:
    (gate, up, down), tokens = _linears(mlp), x.numel() // x.shape[-1]
    suits = x.dtype == gate.weight.dtype == up.weight.dtype and suits_product(x)
    if not suits or tokens > _kernels(x).most_tokens(dtype_code(x)):
        return type(mlp).forward(mlp, x)
    gated = _product(GATED, x, gate.weight, up.weight)
    # With cut weights, the last projection also sums over the ranks.
    return _product(PLAIN, gated, down.weight) if _is_plain(down) and down.weight.dtype == x.dtype else down(gated)


def _kernels(x: Any) -> Any:
    from ...kernels.cuda.product import model_kernels

    return model_kernels(x.device.index)


def _product(kind: int, x: Any, *weights: Any) -> Any:
    (rows, columns), dtype = weights[0].shape, dtype_code(x)
    y, matrices = x.new_empty(*x.shape[:-1], rows), (tuple(w.data_ptr() for w in weights), (0,), (rows,) * len(weights))
    operands = Operands(*matrices, x.data_ptr(), columns, y.data_ptr(), rows, dtype)
    shape = ProductShape(kind, dtype, columns, x.numel() // columns)
    _kernels(x).product(torch.cuda.current_stream().cuda_stream, shape, operands)
    return y
