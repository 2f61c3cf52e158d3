"""Finds a model's weights in a folder of safetensors files, and reads slices of them."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import torch
from safetensors import SafetensorError, safe_open
from transformers import core_model_loading as stock
from transformers.conversion_mapping import get_model_conversion_mapping

from ..errors import InvalidRequest
from .cuts import CannotCut

FLOATS = ("F16", "BF16", "F32", "F64")


class Stored(NamedTuple):
    """A tensor in a file, and its place in a weight. An expert's tensor lacks the weight's first axis."""

    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    start: tuple[int, ...] = ()
    stacked: bool = False


class Checkpoint:
    """Reads only the files' headers. `model` is whole, and on the meta device."""

    def __init__(self, folder: str | os.PathLike[str], model: Any) -> None:
        weights = model.state_dict(keep_vars=True)
        transforms = get_model_conversion_mapping(model)
        renamings = [entry for entry in transforms if isinstance(entry, stock.WeightRenaming)]
        converters = [entry for entry in transforms if isinstance(entry, stock.WeightConverter)]
        converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        sources: dict[str, dict[Any, list[Stored]]] = defaultdict(lambda: defaultdict(list))
        for tensor in sorted(_tensors_in(Path(folder), model.config), key=lambda t: stock.dot_natural_key(t.key)):
            name, pattern = stock.rename_source_key(tensor.key, renamings, converters, model.base_model_prefix, weights)
            if name not in weights and tensor.key in weights:
                name, pattern = tensor.key, None
            if name in weights:
                if weights[name].is_floating_point() and tensor.dtype not in FLOATS:
                    raise CannotCut(f"its checkpoint is quantised: {tensor.key} is stored as {tensor.dtype}")
                sources[name][pattern].append(tensor)
        self._stored = {
            name: _place(name, tuple(weights[name].shape), found, converter_of.get(next(iter(found))))
            for name, found in sources.items()
        }
        present = {id(weights[name]) for name in self._stored}  # One name of a tied weight is enough.
        if missing := [name for name, weight in weights.items() if id(weight) not in present]:
            raise InvalidRequest(f"the model in {folder} lacks {len(missing)} of its weights, such as {missing[0]}")

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def read(self, name: str, out: Any, start: Sequence[int]) -> None:
        """Copies the block of a weight that begins at the index `start` into `out`."""
        for path in dict.fromkeys(tensor.path for tensor in self._stored[name]):
            with _opened(path) as file:  # Closing it drops the pages that the slices have mapped.
                for tensor in self._stored[name]:
                    if tensor.path == path:
                        _copy_overlap(file, tensor, out, start)


def stored_dtype(folder: Path, config: Any) -> Any:
    """Like `from_pretrained`, this takes that of the first float tensor, for a config that does not say."""
    dtypes = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
    try:
        return next((dtypes[tensor.dtype] for tensor in _tensors_in(folder, config) if tensor.dtype in dtypes), None)
    except CannotCut:
        return None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """For torch, safetensors would map the whole file as writable memory, which counts against a rank's limit."""
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise InvalidRequest(f"cannot read the weights in {path}: {error}") from error


def _files_in(folder: Path, config: Any) -> list[Path]:
    if (folder / "adapter_config.json").exists():
        raise CannotCut("its folder holds an adapter")
    named = getattr(config, "transformers_weights", None)
    names = [named] if named else ["model.safetensors", "model.safetensors.index.json"]
    path = next((folder / name for name in names if os.path.lexists(folder / name)), None)
    if path is None:
        raise CannotCut(f"there are no safetensors files in {folder}")
    if path.suffix != ".json":
        return [path]
    try:
        return sorted({folder / name for name in json.loads(path.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InvalidRequest(f"cannot read the index {path}: {error!r}") from error


def _tensors_in(folder: Path, config: Any) -> Iterator[Stored]:
    for path in _files_in(folder, config):
        with _opened(path) as file:
            for key in file.offset_keys():
                header = file.get_slice(key)
                yield Stored(path, key, header.get_dtype(), tuple(header.get_shape()))


def _place(name: str, shape: tuple[int, ...], found: dict[Any, list[Stored]], converter: Any) -> list[Stored]:
    """Lays the stored tensors out as the converter would: each source's are stacked, and the sources concatenated."""
    operations = list(converter.operations) if converter else []
    stacked = bool(operations) and type(operations[0]) is stock.MergeModulelist and operations.pop(0).dim == 0
    axis = operations.pop().dim % len(shape) if operations and type(operations[-1]) is stock.Concatenate else None
    if converter and (operations or len(converter.target_patterns) > 1 or not (stacked or axis is not None)):
        steps = ", ".join(type(operation).__name__ for operation in converter.operations)
        raise CannotCut(f"{name} is converted while loading ({steps}), so it cannot be read in slices")
    placed, length, patterns = [], 0, converter.source_patterns if converter else [None]
    for pattern in patterns:
        tensors, count = found[pattern], shape[0] if stacked else 1
        if len(tensors) != count:
            raise InvalidRequest(
                f"the checkpoint has {len(tensors)} tensors for {pattern or 'all'} of {name}, not {count}"
            )
        block = (count,) * stacked + tensors[0].shape
        fits = len(block) == len(shape) and all(block[i] == size for i, size in enumerate(shape) if i != axis)
        for index, tensor in enumerate(tensors):
            if not fits or tensor.shape != tensors[0].shape:
                raise InvalidRequest(
                    f"{tensor.key} in {tensor.path} has the shape {tensor.shape}, but {name} is {shape}"
                )
            start = tuple(index * (i == 0) + length * (i == axis) for i in range(len(shape)))
            placed.append(tensor._replace(shape=(1,) * stacked + tensor.shape, start=start, stacked=stacked))
        length += 0 if axis is None else block[axis]
    if axis is not None and length != shape[axis]:
        raise InvalidRequest(f"the checkpoint's tensors for {name} do not add up to its shape {shape}")
    return placed


def _copy_overlap(file: Any, tensor: Stored, out: Any, start: Sequence[int]) -> None:
    source, target = [], []
    for theirs, their_size, ours, our_size in zip(tensor.start, tensor.shape, start, out.shape, strict=True):
        first, stop = max(theirs, ours), min(theirs + their_size, ours + our_size)
        if first >= stop:
            return
        source.append(slice(first - theirs, stop - theirs))
        target.append(slice(first - ours, stop - ours))
    index = tuple(source[tensor.stacked :])
    block = file.get_slice(tensor.key)[index] if index else file.get_tensor(tensor.key)
    if block.dtype == ml_dtypes.bfloat16:  # Torch does not know NumPy's form of this type.
        out[tuple(target)].copy_(torch.from_numpy(block.view("int16")).view(torch.bfloat16))
    else:
        out[tuple(target)].copy_(torch.from_numpy(block))
