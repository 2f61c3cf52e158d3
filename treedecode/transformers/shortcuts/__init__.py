"""Faster code for parts of a stock model, which takes their place while a CUDA graph is captured."""

from collections.abc import Callable
from typing import Any

from ..cleanup import Result, with_cleanup
from . import delta_rule, experts, mlp, norms


def with_shortcuts(model: Any, call: Callable[[], Result]) -> Result:
    shortcuts = [shortcut for part in (norms, mlp, experts, delta_rule) for shortcut in part.shortcuts(model)]
    replaced = [vars(owner).get(name) for owner, name, _ in shortcuts]

    def switch_and_call() -> Result:
        for owner, name, function in shortcuts:
            vars(owner)[name] = function
        return call()

    def switch_back() -> None:
        for (owner, name, _), stock in zip(shortcuts, replaced, strict=True):
            if stock is None:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = stock

    return with_cleanup(switch_and_call, switch_back)
