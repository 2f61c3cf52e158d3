"""Finds out what a model needs from its cache, and refuses a model that could not be served exactly."""

from typing import Any, NamedTuple

import torch

from ..errors import InvalidRequest
from . import attention
from .tensorless_cache import FixedLengthCache

LAYER_TYPES = ("full_attention", "sliding_attention")


class AttentionCall(NamedTuple):
    layer: int
    q: Any
    k: Any
    v: Any


def dry_run(model: Any, tokens: Any, positions: Any, length: int) -> list[AttentionCall]:
    """Calls the model as if `length` tokens were cached, and attention returned zeros. No store is involved."""
    calls = []

    def record(layer: int, q: Any, k: Any, v: Any, _: dict[str, Any]) -> Any:
        calls.append(AttentionCall(layer, q, k, v))
        return q.new_zeros((*q.shape[:3], v.shape[3]))

    cache = FixedLengthCache(model.config.get_text_config(decoder=True).num_hidden_layers, length)
    inputs = {"input_ids": tokens, "position_ids": positions, attention.cache_keyword(model): cache}
    with torch.no_grad():
        attention.run_with(model, record, lambda: model(**inputs, use_cache=True))
    return calls


def unwrap(model: Any) -> Any:
    """Returns the transformers model inside the wrappers of `torch.compile` and PEFT. Its layers hold the adapters."""
    model = getattr(model, "_orig_mod", model)
    for adapter in getattr(model, "peft_config", {}).values():
        # These methods do part of their work in the wrapper, or depend on tokens that come later.
        outside = adapter.is_prompt_learning or adapter.peft_type in ("POLY", "XLORA")
        if outside or getattr(adapter, "alora_invocation_tokens", None):
            raise _unsupported(model.config, f"its adapter ({type(adapter).__name__}) does more than change weights")
    return unwrap(model.get_base_model()) if hasattr(model, "get_base_model") else model


def check_config(config: Any) -> None:
    if config.is_encoder_decoder:
        raise _unsupported(config, "it is an encoder-decoder")
    text = config.get_text_config(decoder=True)
    if other := sorted(set(getattr(text, "layer_types", None) or ()) - set(LAYER_TYPES)):
        raise _unsupported(
            config, f"it has layers of type {other[0]}, and only {' and '.join(LAYER_TYPES)} are supported"
        )
    if getattr(text, "num_kv_shared_layers", 0):
        raise _unsupported(config, "some of its layers share the keys of others")
    rope = getattr(text, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        kind = parameters.get("rope_type", "") if isinstance(parameters, dict) else ""
        if "dynamic" in kind or kind == "longrope":
            raise _unsupported(config, f"its RoPE ({kind}) changes with the length, so cached keys would go stale")


def geometry_of(model: Any) -> dict[str, Any]:
    """Returns the keywords of `create` for the model's cache."""
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
        raise InvalidRequest(f"model must be a causal language model of transformers, not {type(model).__name__}")
    check_config(model.config)
    if hasattr(model, "cut") and any(hasattr(type(module), "adapter_layer_names") for module in model.modules()):
        raise _unsupported(model.config, "an adapter was added to a share of its weights: merge it before `load`")
    if model.device.type == "meta":
        raise _unsupported(model.config, "its first weights are offloaded or not loaded")
    positions = torch.arange(2, device=model.device)[None]
    try:
        calls = dry_run(model, positions, positions, 0)
    except InvalidRequest as error:
        raise _unsupported(model.config, str(error)) from error
    except torch._dynamo.exc.TorchDynamoException as error:
        raise _unsupported(model.config, "torch.compile fails on it, as it does with fullgraph=True") from error
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        reason = f"it does not leave attention and its masks to the AttentionInterface ({error!r})"
        raise _unsupported(model.config, reason) from error
    layers = model.config.get_text_config(decoder=True).num_hidden_layers
    if [entry.layer for entry in calls] != list(range(layers)):
        raise _unsupported(model.config, f"its {layers} layers call attention {len(calls)} times, not once each")
    shapes = {(*entry.k.shape[2:], entry.v.shape[3]) for entry in calls}
    if len(shapes) > 1:
        raise _unsupported(model.config, "its layers differ in their KV heads or dims")
    kv_heads, head_dim, value_dim = shapes.pop()
    return {
        "layers": layers,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "value_dim": value_dim,
        "dtype": calls[0].v.dtype,
    }


def _unsupported(config: Any, reason: str) -> InvalidRequest:
    return InvalidRequest(f"this {config.model_type} model cannot run exactly on a sharded cache: {reason}")
