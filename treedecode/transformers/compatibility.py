"""Finds a model's traits, and refuses a model that could not be served exactly."""

import importlib.util
from typing import Any

import torch

from ..cache import footprint
from ..errors import InvalidRequest
from . import mamba_scan
from .masks import chunk_size
from .position_limit import first_position
from .recurrent_layers import Recurrence, new_layers
from .tensorless_cache import FixedLengthCache
from .traits import AttentionCall, Traits, dry_run

ATTENTION_TYPES = ("attention", "full_attention", "sliding_attention", "chunked_attention")
RECURRENT_TYPES = ("linear_attention", "conv", "hybrid", "hybrid_sliding")
LAYER_TYPES = (*ATTENTION_TYPES, *RECURRENT_TYPES, "mlp", "moe")
# If a model's code has one of these functions, transformers takes it from that package where it can.
FAST_KERNELS = {
    "torch_chunk_gated_delta_rule": "fla",
    "chunk_kimi_delta_attention": "fla",
    "mamba2_chunk_scan": "mamba_ssm",
    "mamba_selective_scan": "mamba_ssm",
    "causal_conv1d_fn": "causal_conv1d",
}


def unwrap(model: Any) -> Any:
    """Returns the transformers model inside the wrappers of `torch.compile` and PEFT. Its layers hold the adapters."""
    model = getattr(model, "_orig_mod", model)
    for adapter in getattr(model, "peft_config", {}).values():
        # These methods do part of their work in the wrapper, or depend on tokens that come later.
        outside = adapter.is_prompt_learning or adapter.peft_type in ("POLY", "XLORA")
        if outside or getattr(adapter, "alora_invocation_tokens", None):
            raise unsupported(model.config, f"its adapter ({type(adapter).__name__}) does more than change weights")
    return unwrap(model.get_base_model()) if hasattr(model, "get_base_model") else model


def check_config(config: Any) -> None:
    if config.is_encoder_decoder:
        raise unsupported(config, "it is an encoder-decoder")
    text = config.get_text_config(decoder=True)
    if other := sorted(set(getattr(text, "layer_types", None) or ()) - set(LAYER_TYPES)):
        raise unsupported(config, f"it has layers of type {other[0]}")
    if kind := next((rope["rope_type"] for rope in _ropes(text) if "dynamic" in rope["rope_type"]), None):
        raise unsupported(config, f"its RoPE ({kind}) changes with every length, so cached keys would go stale")


def _ropes(text: Any) -> list[dict[str, Any]]:
    """Some models have a RoPE for each type of layer."""
    rope = getattr(text, "rope_parameters", None) or {}
    return [each for each in (rope, *rope.values()) if isinstance(each, dict) and each.get("rope_type")]


def _rope_switch(text: Any) -> int | None:
    switching = (rope for rope in _ropes(text) if rope["rope_type"] == "longrope" or "long_mscale" in rope)
    if len(lengths := {rope["original_max_position_embeddings"] for rope in switching}) > 1:
        raise InvalidRequest("its layers switch their RoPE at different lengths")
    return lengths.pop() if lengths else None


def traits_of(model: Any) -> Traits:
    """The model may be on the meta device."""
    check_config(model.config)
    try:
        return _traits_of(model, model.config.get_text_config(decoder=True))
    except InvalidRequest as error:
        raise unsupported(model.config, str(error)) from error
    except torch._dynamo.exc.TorchDynamoException as error:
        raise unsupported(model.config, "torch.compile fails on it, as it does with fullgraph=True") from error
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        reason = f"it does not leave attention and its masks to the AttentionInterface ({error!r})"
        raise unsupported(model.config, reason) from error


def _traits_of(model: Any, text: Any) -> Traits:
    mamba_scan.install(model)
    count = 1 if model.device.type == "meta" else 2  # The check of a mask needs two tokens, and their values.
    tokens, chunk = torch.arange(count, device=model.device)[None], chunk_size(text)
    ranks = [part.kv_b_proj.in_features for part in model.modules() if hasattr(part, "kv_b_proj")]
    layers = new_layers(text)
    # At the end of a chunk, a chunked layer shows its widest window.
    calls = dry_run(model, tokens, tokens, FixedLengthCache(layers, chunk - count if chunk else 0, bool(ranks)))
    if not calls:
        raise InvalidRequest("none of its layers attends through the AttentionInterface")
    uses: dict[int, list[AttentionCall]] = {}
    for call in calls:
        uses.setdefault(call.layer, []).append(call)
    firsts = [own[0] for own in uses.values()]
    # A layer that others share keeps everything, since it would drop a chunk's keys before they have read them.
    windows = tuple(own[0].options.get("window") if len(own) == 1 else None for own in uses.values())
    geometry = {
        "layers": len(firsts),
        "kv_heads": [call.k.shape[2] for call in firsts],
        "head_dim": [call.k.shape[3] for call in firsts],
        "value_dim": ranks[: len(firsts)] or [call.v.shape[3] for call in firsts],
        "dtype": (firsts[0].k if ranks else firsts[0].v).dtype,
        "values_in_keys": bool(ranks),
        "retain": [window and window + footprint.SLACK_TOKENS for window in windows] if any(windows) else None,
    }
    reads = tuple((call.layer, call.options.get("window")) for call in calls)
    return Traits(geometry, reads, Recurrence(layers), chunk, _rope_switch(text), first_position(model.config))


def check_loaded(model: Any) -> None:
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
        raise InvalidRequest(f"model must be a causal language model of transformers, not {type(model).__name__}")
    if hasattr(model, "cut") and any(hasattr(type(module), "adapter_layer_names") for module in model.modules()):
        raise unsupported(model.config, "an adapter was added to a share of its weights: merge it before `load`")
    if model.device.type == "meta":
        raise unsupported(model.config, "its first weights are offloaded or not loaded")


def missing_kernels(model: Any) -> list[str]:
    """Returns the packages that would make the model's recurrent layers faster on a GPU."""
    wanted = {package for name, package in FAST_KERNELS.items() if mamba_scan.modules_defining(model, name)}
    return sorted(package for package in wanted if not importlib.util.find_spec(package))


def unsupported(config: Any, reason: str) -> InvalidRequest:
    return InvalidRequest(f"this {config.model_type} model cannot run exactly on a sharded cache: {reason}")
