"""Everything about a model that decides its keys and values, in a form that a named document can store."""

import collections
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from ..errors import InvalidRequest
from ..models.cut_model import owned_pieces
from .fingerprint import MODULUS, Fingerprint

IRRELEVANT_SETTINGS = ("transformers_version", "architectures", "dtype", "use_cache", "return_dict")
ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def identify(model: Any) -> dict[str, Any]:
    text = model.config.get_text_config(decoder=True)
    settings = {
        name: _digest(value)
        for name, value in text.to_dict().items()
        if not (name.startswith(("_", "output_")) or name.endswith("_token_id") or name in IRRELEVANT_SETTINGS)
    }
    # RoPE's frequencies are computed, not loaded, so their last bits vary between machines. A sum of logarithms can be
    # compared with a tolerance, and still shows that `model.bfloat16()` has rounded them.
    is_switched = "longrope" in str(getattr(text, "rope_parameters", None))  # Its frequencies follow the last call.
    buffers = model.named_buffers(remove_duplicate=not is_switched)
    frequencies = (buffer for name, buffer in buffers if "inv_freq" in name and ("original" in name) == is_switched)
    return {
        "source": str(model.name_or_path)[-200:],
        "dtype": str(model.dtype).removeprefix("torch."),
        "settings": settings,
        "adapters": _digest(list(_adapter_states(model))),
        "rope": sum(buffer.cpu().double().clamp(min=1e-30).log().sum().item() for buffer in frequencies),
        "fingerprint": f"{_fingerprint(model):016x}",
    }


def _fingerprint(model: Any) -> int:
    weights = Fingerprint()
    if hasattr(model, "partition"):
        for name, piece, offsets, _ in owned_pieces(model):
            weights.add(name, piece, offsets)
        return sum(model.partition.gather(weights.value())) % MODULUS
    for name, value in _in_memory(model, model.state_dict().items()):
        for part_name, tensor in _plain_tensors(name, value):
            weights.add(part_name, tensor)
    return weights.value()


def difference(stored: dict[str, Any], model: Any, current: dict[str, Any]) -> str | None:
    """Says how the model that made a stored document differs from `model`, whose identity is `current`."""
    # A setting that only one of them has comes from another version of transformers.
    if changed := [name for name, value in current["settings"].items() if stored["settings"].get(name, value) != value]:
        return f"another {changed[0]}"
    if stored["dtype"] != current["dtype"]:
        return f"dtype {stored['dtype']}, not {current['dtype']}"
    if "fingerprint" not in stored:
        return None if stored["weights"] == _format_1_checksum(model) else "other weights"
    if stored["fingerprint"] != current["fingerprint"]:
        return "other weights"
    if stored["adapters"] != current["adapters"]:
        return "other active adapters, or another scaling of them"
    return "other RoPE frequencies" if abs(stored["rope"] - current["rope"]) > 1e-4 else None


def _digest(value: Any) -> str:
    return xxhash.xxh32_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def _adapter_states(model: Any) -> Iterator[Any]:
    for name, module in model.named_modules():
        if hasattr(type(module), "adapter_layer_names"):  # PEFT's layers and wrappers all have this.
            if any("adapter_names" in getattr(hook, "keywords", ()) for hook in module._forward_pre_hooks.values()):
                raise InvalidRequest("with a sharded cache, adapter_names is not available: use set_adapter")
            yield name, [getattr(module, attribute, None) for attribute in ADAPTER_STATE]


def _in_memory(model: Any, named_tensors: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Loads the tensors that accelerate has offloaded, one at a time."""
    for name, tensor in named_tensors:
        if getattr(tensor, "is_meta", False):
            from accelerate.utils import align_module_device

            path, _, attribute = name.rpartition(".")
            with align_module_device(owner := model.get_submodule(path)):
                tensor = getattr(owner, attribute).detach()
        yield name, tensor


def _plain_tensors(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Takes quantized and sparse weights apart into ordinary tensors, whose memory holds their values."""
    if isinstance(value, tuple | list):
        for index, part in enumerate(value):
            yield from _plain_tensors(f"{name}.{index}", part)
    elif hasattr(value, "__tensor_flatten__"):  # The tensor classes of torchao and quanto wrap other tensors.
        for attribute in value.__tensor_flatten__()[0]:
            yield from _plain_tensors(f"{name}.{attribute}", getattr(value, attribute))
    elif torch.is_tensor(value):
        tensor = value.dequantize() if value.is_quantized else value.to_dense()
        if tensor.numel() and not tensor.data_ptr():
            raise InvalidRequest(f"cannot read the weight {name}, a {type(value).__name__}, to identify the model")
        yield name, tensor


def _format_1_checksum(model: Any) -> str:
    """Documents of format 1 have only this checksum. It misses weights that were moved, and some that were scaled."""
    whole = (_row_sums(weights) for _, weights in _in_memory(model, model.named_parameters()))
    row_sums = _joined_row_sums(model) if hasattr(model, "partition") else whole
    return xxhash.xxh3_64_hexdigest(b"".join(sorted(xxhash.xxh3_64_digest(sums.tobytes()) for sums in row_sums)))


def _row_sums(weights: Any) -> np.ndarray:
    rows = weights.detach().view(INTEGERS[weights.element_size()])
    return rows.sum(-1, dtype=rows.dtype).cpu().numpy()


def _joined_row_sums(model: Any) -> Iterator[np.ndarray]:
    """Adds up the row sums of each parameter's slices, over the ranks that share the copy."""
    pieces = collections.defaultdict(list)
    for name, piece, offsets, _ in owned_pieces(model):
        pieces[name].append((_row_sums(piece.contiguous()), offsets[:-1]))
    # The last part of a copy keeps a slice of every parameter.
    listed = [(name, weights.element_size()) for name, weights in model.named_parameters()]
    for name, item_bytes in model.partition.gather(listed)[model.partition.share.parts - 1]:
        own = np.zeros(model.cut.slices[name].whole_shape[:-1], f"i{item_bytes}")
        for sums, offsets in pieces[name]:
            place: Any = (*(slice(first, first + size) for first, size in zip(offsets, sums.shape, strict=True)), ...)
            own[place] += sums
        parts = [np.frombuffer(part, own.dtype) for part in model.partition.gather(own.tobytes())]
        yield np.sum(parts, axis=0, dtype=own.dtype)
