"""Runs an RMS norm in fewer kernels. The eight of Llama's would take a tenth of a token's time."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import rms_norm, silu
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNorm, Qwen3NextRMSNormGated

from .stock import Shortcut, has_code_of


def shortcuts(model: Any) -> Iterator[Shortcut]:
    forms: dict[Any, Any] = {LlamaRMSNorm: _plain, Qwen3NextRMSNorm: _zero_centred, Qwen3NextRMSNormGated: _gated}
    for module in model.modules():
        for kind, function in forms.items():
            if has_code_of(module, kind) and _has_usual_helper(module):
                yield Shortcut(module, "forward", functools.partial(function, module))


def _has_usual_helper(norm: Any) -> bool:
    return not hasattr(norm, "_norm") or norm._norm.__code__.co_code == Qwen3NextRMSNorm._norm.__code__.co_code


def _plain(norm: Any, hidden_states: Any) -> Any:
    if hidden_states.dtype != norm.weight.dtype:  # The result must then have the wider of the two dtypes.
        return type(norm).forward(norm, hidden_states)
    return rms_norm(hidden_states, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _zero_centred(norm: Any, x: Any) -> Any:
    if x.dtype == norm.weight.dtype == torch.float32:
        return rms_norm(x, norm.weight.shape, 1 + norm.weight, norm.eps)
    # In 16 bits, one plus the weight would lose the weight's last bits. `addcmul` works in float32.
    normed = rms_norm(x, norm.weight.shape, None, norm.eps)
    return torch.addcmul(normed, normed, norm.weight).type_as(x)


def _gated(norm: Any, hidden_states: Any, gate: Any) -> Any:
    if getattr(norm, "activation", "silu") != "silu" or not hidden_states.dtype == gate.dtype == norm.weight.dtype:
        return type(norm).forward(norm, hidden_states, gate)
    return rms_norm(hidden_states, norm.weight.shape, norm.weight, norm.variance_epsilon) * silu(gate)
