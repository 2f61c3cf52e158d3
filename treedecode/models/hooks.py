"""Makes a stock module compute on its slices, and join its result with those of the other ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import linear, pad
from transformers.pytorch_utils import Conv1D

from ..comm.shares import Share
from ..errors import InvalidRequest
from .cuts import Role, Slice
from .sums import LargeSums

AllSum = Callable[[Any], Any]


def install(module: Any, role: Role, weight: Slice | None, share: Share, all_sum: AllSum) -> None:
    """`module` has its slices already. Experts have no `weight`."""
    if isinstance(module, Conv1D):
        module.nx, module.nf = module.weight.shape
        module.forward = partial(_conv1d, module)
    elif isinstance(module, torch.nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    if weight is None:
        if not module.down_proj.numel():  # The grouped kernels refuse empty matrices.
            module.forward = lambda hidden_states, *_, **__: torch.zeros_like(hidden_states)
    elif role == "embedding":
        module.padding_idx = None  # It matters only to gradients, and may lie outside the slice.
        module.forward = partial(_embed, module, weight.ranges[0])
    elif role == "gathered":
        margins = weight.ranges[0].start, weight.whole_shape[0] - weight.ranges[0].stop
        module.register_forward_hook(lambda _, __, output: pad(output, margins))
    elif role in ("rowwise_of_heads", "rowwise_of_whole"):
        first = share.of_heads(weight.whole_shape[weight.axis or 0]).start if role == "rowwise_of_heads" else 0
        own = slice(weight.ranges[0].start - first, weight.ranges[0].stop - first)
        module.register_forward_pre_hook(lambda _, inputs: inputs[0][..., own])
    if role.startswith("rowwise") and isinstance(all_sum, LargeSums):
        module.forward = partial(all_sum.of_product, module.forward)
    elif role != "colwise":
        module.register_forward_hook(lambda _, __, output: all_sum(output))


def _conv1d(module: Any, x: Any) -> Any:
    """The stock code needs a bias, and a slice that is not empty."""
    return linear(x, module.weight.T, module.bias)


def _embed(module: Any, rows: range, input_ids: Any) -> Any:
    """Gives zeros for the tokens of other ranks."""
    inside, problem = (input_ids >= 0) & (input_ids < module.num_embeddings), "a token id lies outside the vocabulary"
    if input_ids.is_cuda:  # As with the stock embedding, the GPU checks this, so that the host need not wait.
        torch._assert_async(inside.all(), problem)
    elif not input_ids.is_meta and not inside.all():
        raise InvalidRequest(f"{problem} of {module.num_embeddings}")
    if not rows:
        return module.weight.new_zeros((*input_ids.shape, module.embedding_dim))
    nearest = input_ids.clamp(rows.start, rows.stop - 1)
    return type(module).forward(module, nearest - rows.start).masked_fill((nearest != input_ids)[..., None], 0)
