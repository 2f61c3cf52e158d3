"""Loads a model, its configuration or its tokenizer from the hub or a directory."""

import os
from typing import Any

import torch
import transformers

from ..errors import InvalidRequest, Unavailable
from .compatibility import check_config
from .rope_scaling import scale_rope


def check_revision(source: str, revision: str | None) -> None:
    if revision and os.path.isdir(source):
        raise InvalidRequest(f"a revision (--revision) needs a model on the hub, and {source!r} is a folder")


def _load(kind: Any, source: str, **keywords: Any) -> Any:
    try:
        return kind.from_pretrained(source, **{"trust_remote_code": False} | keywords)
    except Exception as error:  # The hub, JSON, safetensors and each tokenizer library raise their own kinds.
        raise InvalidRequest(f"cannot load the model {source!r}: {error}") from error


def auto_class(config: Any) -> Any:
    """Some checkpoints that also see images have no class for their text alone."""
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForImageTextToText if sees and not is_causal else transformers.AutoModelForCausalLM


def load_config(source: str, rope_scaling: Any = None, **keywords: Any) -> Any:
    check_revision(source, keywords.get("revision"))
    config = _load(transformers.AutoConfig, source, **keywords)
    if rope_scaling is not None:
        scale_rope(config, rope_scaling)
    check_config(config)
    return config


def load_model(source: str, config: Any, device: str, **keywords: Any) -> Any:
    transformers.logging.disable_progress_bar()
    if device != "cpu" and not torch.cuda.is_available():
        raise Unavailable("torch sees no GPU: install a CUDA build of it, or pass --device cpu")
    keywords = {"dtype": "auto"} | keywords | {"config": config, "output_loading_info": True}
    model, report = _load(auto_class(config), source, **keywords)
    if missing := sorted(report["missing_keys"]):
        raise InvalidRequest(f"the model {source!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    try:
        return model.to(device)
    except torch.OutOfMemoryError as error:
        raise Unavailable(f"the weights must fit one device, and {device} has no room for them") from error


def load_tokenizer(source: str, **keywords: Any) -> Any:
    return _load(transformers.AutoTokenizer, source, **keywords)
