"""Runs Llama's RMS norm as one kernel in place of eight. In a CUDA graph, the eight take a tenth of a token's time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from .cleanup import Result, with_cleanup


def with_fused_norms(model: Any, call: Callable[[], Result]) -> Result:
    """Replaces only the norms whose code is Llama's, which Mistral, Qwen and DeepSeek have copied."""
    usual = _code(LlamaRMSNorm)
    norms = [module for module in model.modules() if _code(type(module)) == usual and "forward" not in vars(module)]

    def fuse_and_call() -> Result:
        for norm in norms:
            norm.forward = functools.partial(_fused, norm)
        return call()

    return with_cleanup(fuse_and_call, lambda: [vars(norm).pop("forward", None) for norm in norms])


def _code(kind: Any) -> tuple[Any, ...] | None:
    code = getattr(kind.forward, "__code__", None)
    return code and (code.co_code, code.co_consts, code.co_names)


def _fused(norm: Any, hidden_states: Any) -> Any:
    if hidden_states.dtype != norm.weight.dtype:  # The result must then have the wider of the two dtypes.
        return type(norm).forward(norm, hidden_states)
    return torch.nn.functional.rms_norm(hidden_states, norm.weight.shape, norm.weight, norm.variance_epsilon)
