"""Recognises the stock code that a shortcut may replace."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers.activations import SiLUActivation


class Shortcut(NamedTuple):
    """`function` takes the place of an attribute of a module."""

    owner: Any
    name: str
    function: Callable[..., Any]


def has_code_of(module: Any, kind: Any) -> bool:
    """Many families have copied another's class under a name of their own."""
    return "forward" not in vars(module) and _code(type(module)) == _code(kind)


def _code(kind: Any) -> tuple[Any, ...] | None:
    code = getattr(kind.forward, "__code__", None)
    return code and (code.co_code, code.co_consts, code.co_names)


def suits_kernels(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cuda
    return is_plain and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)


def suits_product(tensor: Any) -> bool:
    """The products read rows in vectors of 16 bytes."""
    return suits_kernels(tensor) and tensor.is_contiguous() and not (tensor.shape[-1] % 8 or tensor.data_ptr() % 16)


def is_silu(activation: Any) -> bool:
    return type(activation) in (SiLUActivation, torch.nn.SiLU) and not activation._forward_hooks
