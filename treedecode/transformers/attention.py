"""The attention and mask functions that we register with transformers, and their routing to the current cache."""

import inspect
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from ..errors import InvalidRequest
from .cleanup import Result, with_cleanup

NAME = "treedecode"
# The arguments are a layer's index, its q, k and v as [batch, tokens, heads, dim], and the options of `decode`.
Attend = Callable[[int, Any, Any, Any, dict[str, Any]], Any]
# Models hand their unknown keywords on to attention. `generate` leaves the tokenizers of `stop_strings` among them.
IGNORED_KEYWORDS = ("position_ids", "cache_position", "labels", "logits_to_keep", "tokenizer", "assistant_tokenizer")


class Mask(NamedTuple):
    """The model passes this to its attention in place of a mask tensor, which would grow with the context."""

    window: int | None
    ndim: int = 4  # Some models prepare their mask twice, but pass a 4-D mask through unchanged.


class _Call(threading.local):
    attend: Attend | None = None
    layer: int | None = None  # The cache's `update` sets this, and the attention that follows clears it.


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
        _call.attend, _call.layer = attend, None
        result = call()
        _check_attended()
        return result

    def switch_back() -> None:
        _call.attend = None
        with _switching:
            if id(config) in _switched:
                stock, threads = _switched[id(config)]
                threads.discard(thread)
                if not threads:
                    config._attn_implementation = stock
                    del _switched[id(config)]

    return with_cleanup(switch_and_call, switch_back)


@torch.compiler.disable
def begin_layer(layer: int) -> None:
    if not _call.attend:
        raise InvalidRequest("this cache holds no tensors, and works only in a call of the model that it was made for")
    _check_attended()
    _call.layer = layer


def _check_attended() -> None:
    if _call.layer is not None:
        raise InvalidRequest(f"layer {_call.layer} computes attention itself, not through the AttentionInterface")


@torch.compiler.disable
def _attention(module: Any, q: Any, k: Any, v: Any, attention_mask: Any, **keywords: Any) -> tuple[Any, None]:
    layer, _call.layer = _call.layer, None
    if not _call.attend:
        raise InvalidRequest("another thread is using this model with a sharded cache: wait for it, or copy the model")
    if layer is None:
        raise InvalidRequest("a layer attends to keys that it has not just put into the cache")
    options = _options(module, attention_mask, keywords)
    out = _call.attend(layer, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), options)
    if q.requires_grad:
        out.requires_grad_().register_hook(_refuse_gradient)
    return out, None


def _refuse_gradient(_: Any) -> None:
    raise InvalidRequest("attention over a sharded cache has no gradient")


def _options(module: Any, mask: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(mask, Mask):
        raise InvalidRequest("its attention mask is not causal with padding and a window, but a custom one")
    if keywords.pop("dropout", 0):
        raise InvalidRequest("attention dropout is on: call model.eval()")
    if keywords.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise InvalidRequest("its attention is not causal")
    if keywords.get("output_attentions"):
        raise InvalidRequest("output_attentions is not available: use Sequence.weights")
    keywords.pop("sliding_window", None)  # The window comes from the mask, as in eager attention.
    names = {"scaling": "scale", "softcap": "softcap", "s_aux": "sinks"}
    options = {ours: keywords.pop(theirs, None) for theirs, ours in names.items()} | {"window": mask.window}
    for name, value in keywords.items():
        if not isinstance(value, int | None) and name not in IGNORED_KEYWORDS:
            raise InvalidRequest(f"its attention takes `{name}`, which would be ignored")
    return {name: value for name, value in options.items() if value is not None}


@torch.compiler.disable
def _mask(
    *, q_length: int, q_offset: int, mask_function: Any, local_size: int | None = None, **keywords: Any
) -> Mask | None:
    """Returns None for an unsupported mask. Attention refuses it later, since models also make masks they never use."""
    if keywords.get("use_vmap"):
        return None
    if mask_function is not causal_mask_function and q_length > 1:
        query = torch.arange(q_offset, q_offset + q_length, device=keywords.get("device"))
        rows = torch.arange(keywords["batch_size"], device=query.device)[:, None]
        first = (query - local_size + 1).clamp(min=0) if local_size else torch.zeros_like(query)
        edges = (first, True), (query, True), ((first - 1).clamp(min=0), first == 0)
        right = all((mask_function(rows, 0, query, key) == seen).all() for key, seen in edges)
        if not right or mask_function(rows, 0, query[:-1], query[1:]).any():
            return None
    return Mask(local_size)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
