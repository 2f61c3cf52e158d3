"""Computes 16-bit products in float32 on CPUs that lack 16-bit instructions, where PyTorch's own are far slower."""

import contextlib
import functools
from typing import Any

import torch
from torch.nn.functional import conv1d, linear

FEWEST_TOKENS = 8  # For fewer, converting the weights takes longer than it saves.
WIDENED_WEIGHTS = 1 << 20  # So many are converted at a time, which lets them stay in the processor's cache.


@functools.cache
def is_slow(dtype: Any) -> bool:
    checks = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    return dtype in checks and not (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, checks[dtype])())


def widened(model: Any, tokens: int, has_convolutions: bool) -> contextlib.AbstractContextManager[Any]:
    """Call the model within the result. PyTorch adds in float32 either way, so only the order of the sums changes."""
    pays = (has_convolutions or tokens >= FEWEST_TOKENS) and model.device.type == "cpu" and is_slow(model.dtype)
    return _Widening() if pays else contextlib.nullcontext()


class _Widening(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (function is linear or function is conv1d) and set(types) <= {torch.Tensor}:  # Subclasses are quantised.
            return (_linear if function is linear else _conv1d)(*args, **kwargs or {})
        return function(*args, **kwargs or {})


def _suits(input: Any, weight: Any) -> bool:
    return input.dtype == weight.dtype and input.is_cpu and is_slow(input.dtype) and weight.numel() > 0


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if not _suits(input, weight) or weight.ndim != 2 or input.numel() < FEWEST_TOKENS * weight.shape[1]:
        return linear(input, weight, bias)
    wide, out = input.float(), input.new_empty((*input.shape[:-1], len(weight)))
    count = max(WIDENED_WEIGHTS // weight.shape[1], 256)
    for rows in (slice(start, start + count) for start in range(0, len(weight), count)):
        out[..., rows] = linear(wide, weight[rows].float(), None if bias is None else bias[rows].float())
    return out


def _conv1d(input: Any, weight: Any, bias: Any = None, *arguments: Any, **keywords: Any) -> Any:
    """In 16 bits, PyTorch would loop over the channels."""
    if not _suits(input, weight):
        return conv1d(input, weight, bias, *arguments, **keywords)
    wide_bias = None if bias is None else bias.float()
    return conv1d(input.float(), weight.float(), wide_bias, *arguments, **keywords).to(input.dtype)
