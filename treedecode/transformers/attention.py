"""The attention function that we register with transformers, and its routing to the current cache."""

import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from ..errors import InvalidRequest
from . import mamba_scan
from .cleanup import Result, with_cleanup
from .latent import attend_in_latent, is_latent
from .masks import Mask, describe_mask

NAME = "treedecode"
# The arguments are a layer of the sequence, its q, k and v as [batch, tokens, heads, dim], and the options of `decode`.
# A latent cache has no v. A layer comes again if a later one of the model shares its keys, maybe with fewer queries.
Attend = Callable[[int, Any, Any, Any, dict[str, Any]], Any]
# Models hand their unknown keywords on to attention. `generate` leaves the tokenizers of `stop_strings` among them.
IGNORED_KEYWORDS = ("position_ids", "cache_position", "labels", "logits_to_keep", "tokenizer", "assistant_tokenizer")


class _Call(threading.local):
    attend: Attend | None = None
    layer: int | None = None  # The cache's `update` sets this, and the attention that follows clears it.
    latent: tuple[Any, Any] | None = None  # If the cache is a latent one, `update` was given this.
    stored: list[tuple[Any, Any]]  # These are weak references to the k and v of each layer of the sequence so far.


_call = _Call()
# For each config in use, this holds its original attention implementation and the threads that are calling the model.
_switched: dict[int, tuple[Any, set[int]]] = {}
_switching = threading.RLock()


def cache_keyword(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def run_with(model: Any, attend: Attend, call: Callable[[], Result]) -> Result:
    """Routes the model's attention to `attend` during `call`. Afterwards the model is as it was."""
    config, thread = model.config.get_text_config(decoder=True), threading.get_ident()

    def switch_and_call() -> Result:
        with _switching:
            _switched.setdefault(id(config), (config._attn_implementation, set()))[1].add(thread)
            config._attn_implementation = NAME
        _call.attend, _call.layer, _call.stored = attend, None, []
        result = call()
        _check_attended()
        return result

    def switch_back() -> None:
        _call.attend = _call.latent = None
        mamba_scan.go_on_from(None)
        with _switching:
            if id(config) in _switched:
                stock, threads = _switched[id(config)]
                threads.discard(thread)
                if not threads:
                    config._attn_implementation = stock
                    del _switched[id(config)]

    return with_cleanup(switch_and_call, switch_back)


@torch.compiler.disable
def begin_layer(layer: int, latent: tuple[Any, Any] | None) -> None:
    if not _call.attend:
        raise InvalidRequest("this cache holds no tensors, and works only in a call of the model that it was made for")
    _check_attended()
    _call.layer, _call.latent = layer, latent


def _check_attended() -> None:
    if _call.layer is not None:
        raise InvalidRequest(f"layer {_call.layer} computes attention itself, not through the AttentionInterface")


@torch.compiler.disable
def _attention(module: Any, q: Any, k: Any, v: Any, attention_mask: Any, **keywords: Any) -> tuple[Any, None]:
    is_new, _call.layer, attend = _call.layer is not None, None, _call.attend
    if not attend:
        raise InvalidRequest("another thread is using this model with a sharded cache: wait for it, or copy the model")
    layer, options = _layer_of(k, v, is_new), _options(q, attention_mask, keywords)
    if not (latent := _call.latent):
        out = attend(layer, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), options)
    elif is_new and is_latent(module, latent):
        options.setdefault("scale", q.shape[3] ** -0.5)
        out = attend_in_latent(module, q.transpose(1, 2), latent, lambda q, k: attend(layer, q, k, None, options))
    else:
        raise InvalidRequest("its attention is not latent in every layer")
    if q.requires_grad:
        out.requires_grad_().register_hook(_refuse_gradient)
    return out, None


def _layer_of(k: Any, v: Any, is_new: bool) -> int:
    """A sequence's layers are numbered in the order in which the model attends, so that recurrent layers take none."""
    for layer, (keys, values) in enumerate(() if is_new else _call.stored):
        if keys() is k and values() is v:
            return layer
    if not (is_new or (_call.stored and _call.stored[-1][0]() is k)):  # Differential attention has two sets of values.
        raise InvalidRequest("a layer attends to keys that no layer has put into the cache")
    _call.stored.append((weakref.ref(k), weakref.ref(v)))
    return len(_call.stored) - 1


def _refuse_gradient(_: Any) -> None:
    raise InvalidRequest("attention over a sharded cache has no gradient")


def _options(q: Any, mask: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(mask, Mask):
        raise InvalidRequest(
            "its attention mask is not causal with padding and a window, but a custom one, as for an image"
        )
    if keywords.pop("dropout", 0):
        raise InvalidRequest("attention dropout is on: call model.eval()")
    if keywords.get("is_causal") is False:
        raise InvalidRequest("its attention is not causal")
    if keywords.get("output_attentions"):
        raise InvalidRequest("output_attentions is not available: use Sequence.weights")
    keywords.pop("sliding_window", None)  # The window comes from the mask, as in eager attention.
    names = {"scaling": "scale", "softcap": "softcap", "s_aux": "sinks"}
    options = {ours: keywords.pop(theirs, None) for theirs, ours in names.items()} | mask.options(q.shape[2], q.device)
    for name, value in keywords.items():
        if not isinstance(value, int | None) and name not in IGNORED_KEYWORDS:
            raise InvalidRequest(f"its attention takes `{name}`, which would be ignored")
    return {name: value for name, value in options.items() if value is not None}


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, describe_mask)
