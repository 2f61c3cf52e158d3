"""Runs one token of the gated delta rule in one kernel, where plain PyTorch takes thirty."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from ...api.tensors import as_tensor
from ...models.fused import dtype_code
from ..mamba_scan import modules_defining
from .stock import Shortcut, suits_kernels

NAME = "torch_recurrent_gated_delta_rule"
MOST_KEY_DIMS = 256  # A thread block holds so many rows of the state in its registers.
# The model passes its own keywords on, and these make no difference to the rule.
IGNORED = ("position_ids", "use_cache", "output_router_logits", "output_attentions", "output_hidden_states")


def shortcuts(model: Any) -> Iterator[Shortcut]:
    for module in modules_defining(model, NAME):
        if model.device.type == "cuda" and _agrees(stock := getattr(module, NAME), model.device):
            yield Shortcut(module, NAME, functools.partial(_step, stock))


@functools.cache
def _agrees(stock: Any, device: Any) -> bool:
    """Only the function's name says that it is the rule, so it is tried."""
    draw = functools.partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    (q, k, v), (decay, rate), state = draw(3, 2, 1, 3, 32), draw(2, 2, 1, 3), draw(2, 3, 32, 32)
    keywords = {"g": -decay.abs(), "beta": rate.sigmoid(), "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    theirs = stock(q, k, v, initial_state=state.clone(), **keywords)
    ours = _step(stock, q, k, v, initial_state=state, **keywords)
    return all(a.shape == b.shape and torch.allclose(a, b, atol=1e-4) for a, b in zip(theirs, ours, strict=True))


def _step(stock: Any, q: Any, k: Any, v: Any, **keywords: Any) -> tuple[Any, Any]:
    from ...kernels.cuda.product import model_kernels

    rest = {name: value for name, value in keywords.items() if value is not None and name not in IGNORED}
    log_decay, rate, state = (rest.pop(name, None) for name in ("g", "beta", "initial_state"))
    if not (
        rest == {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        and all(map(suits_kernels, (q, k, v, log_decay, rate, state)))
        and q.shape == k.shape == (len(state), 1, *state.shape[1:3])
        and log_decay.shape == rate.shape == v.shape[:3] == q.shape[:3]
        and state.is_contiguous()
        and state.dtype in (torch.float32, q.dtype)
        and state.shape[2] <= MOST_KEY_DIMS
    ):
        return stock(q, k, v, **keywords)
    out, arrays = q.new_empty(v.shape), (q[:, 0], k[:, 0], v[:, 0], log_decay[:, 0, :, None], rate[:, 0, :, None])
    fields = [field for array in arrays for field in as_tensor("an input", array).fields]
    fields += state.data_ptr(), out.data_ptr(), v.shape[3], dtype_code(state)
    model_kernels(q.device.index).delta_rule(
        torch.cuda.current_stream().cuda_stream, dtype_code(q), state.shape, *fields
    )
    return out, state
