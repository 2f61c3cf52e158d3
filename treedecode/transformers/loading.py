"""Loads a model, its configuration or its tokenizer from the hub or a directory."""

from typing import Any

import torch
import transformers

from ..errors import InvalidRequest, Unavailable
from .compatibility import check_config


def _load(kind: Any, source: str, **keywords: Any) -> Any:
    try:
        return kind.from_pretrained(source, trust_remote_code=False, **keywords)
    except Exception as error:  # The hub, JSON, safetensors and each tokenizer library raise their own kinds.
        raise InvalidRequest(f"cannot load the model {source!r}: {error}") from error


def load_config(source: str) -> Any:
    config = _load(transformers.AutoConfig, source)
    check_config(config)
    return config


def load_model(source: str, dtype: str, device: str) -> Any:
    transformers.logging.disable_progress_bar()
    if device != "cpu" and not torch.cuda.is_available():
        raise Unavailable("torch sees no GPU: install a CUDA build of it, or pass --device cpu")
    model, report = _load(transformers.AutoModelForCausalLM, source, dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise InvalidRequest(f"the model {source!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    try:
        return model.to(device)
    except torch.OutOfMemoryError as error:
        raise Unavailable(f"the weights must fit one device, and {device} has no room for them") from error


def load_tokenizer(source: str) -> Any:
    return _load(transformers.AutoTokenizer, source)
