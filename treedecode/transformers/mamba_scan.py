"""Lets a Mamba-1 mixer, as in Jamba, go on from its state. The stock scan starts every chunk from zero."""

import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import silu, softplus


class _Scan(threading.local):
    first_states: Iterator[Any] = iter(())


_scan = _Scan()


def go_on_from(state: Any) -> None:
    """Only the layers of a sharded cache call this, so other calls stay as they were. Zamba scans head by head."""
    _scan.first_states = iter(() if state is None else state.unbind(1) if state.ndim == 4 else [state])


def modules_defining(model: Any, function: str) -> list[Any]:
    """Returns the Python modules of the model's code that have this function."""
    modules = (sys.modules.get(name) for name in {type(part).__module__ for part in model.modules()})
    return [module for module in modules if hasattr(module, function)]


def forgets_between_chunks(model: Any) -> bool:
    return bool(modules_defining(model, "mamba_selective_scan"))


def install(model: Any) -> None:
    for module in modules_defining(model, "mamba_selective_scan"):
        if getattr(module.mamba_selective_scan, "func", None) is not _continued:
            module.mamba_selective_scan = functools.partial(_continued, module.mamba_selective_scan)


def _continued(stock: Any, x: Any, dt: Any, decay: Any, b: Any, c: Any, **keywords: Any) -> Any:
    """The recurrence is linear, so what remains of the first state can be added to a scan from zero.

    `x` and `dt` are [batch, channels, tokens], `decay` is [channels, modes], and `c` is [batch, modes, tokens].
    """
    first = next(_scan.first_states, None)
    result = stock(x, dt, decay, b, c, **keywords)
    if first is None or not keywords.get("return_last_state"):
        return result
    (out, last), bias, gate = result, keywords.get("delta_bias"), keywords.get("z")
    steps = dt.float() + (0 if bias is None else bias[:, None])
    elapsed = (softplus(steps) if keywords.get("delta_softplus") else steps).cumsum(dim=2)
    added = torch.zeros_like(elapsed)
    for mode in range(decay.shape[1]):  # All modes at once would take 16 times the memory.
        added += (elapsed * decay[:, mode, None]).exp() * first[:, :, mode, None] * c[:, None, mode]
    added = added if gate is None else added * silu(gate.float())
    return (out + added).to(out.dtype), (last + (elapsed[:, :, -1:] * decay).exp() * first).to(last.dtype)
