"""Finds the largest logits."""

from typing import Any

import torch

from ..models.fused import dtype_code

NOT_FINITE = -1  # This stands in place of a token whose logits have no finite maximum. greedy.cu writes it too.


def greedy(logits: Any, engine_device: str = "cpu") -> tuple[Any, Any]:
    """Returns each row's largest logit, and its first token or NOT_FINITE.

    If the logits are on `engine_device`, which can run our kernels, one kernel does the work of nine of torch's.
    """
    if not logits.is_cuda or str(logits.device) != engine_device or logits.stride(1) != 1 or logits.itemsize > 4:
        largest, tokens = logits.max(dim=1)
        return largest, tokens.where(largest.isfinite(), NOT_FINITE)
    from ..kernels.cuda.product import model_kernels

    largest, tokens = (logits.new_empty(len(logits), dtype=dtype) for dtype in (torch.float32, torch.long))
    fields = logits.data_ptr(), tokens.data_ptr(), largest.data_ptr(), logits.shape[1], logits.stride(0)
    with torch.cuda.device(logits.device):
        stream = torch.cuda.current_stream().cuda_stream
        model_kernels(logits.device.index).greedy(stream, dtype_code(logits), len(logits), *fields)
    return largest, tokens
