"""Runs a model's own code so that it never waits for the GPU, which a CUDA graph requires."""

from collections.abc import Callable
from typing import Any

from .cleanup import Result, with_cleanup
from .shortcuts import with_shortcuts

SETTINGS = {
    "_experts_implementation": "batched_mm",  # The other ways to run experts ask the GPU which ones were chosen.
    "pad_token_id": None,  # Some models look for it among the tokens, only to warn.
}


def as_in_a_graph(model: Any, call: Callable[[], Result]) -> Result:
    config = model.config.get_text_config(decoder=True)
    stock = {name: getattr(config, name) for name in SETTINGS if hasattr(config, name)}

    def switch_and_call() -> Result:
        config.update({name: SETTINGS[name] for name in stock})
        return with_shortcuts(model, call)

    return with_cleanup(switch_and_call, lambda: config.update(stock))
