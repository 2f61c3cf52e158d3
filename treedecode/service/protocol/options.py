"""The attention options on the wire. Scalars go in the header, and arrays follow the queries, keys and values."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import checks
from ...api.geometry import MAX_TOKENS
from ...api.masking import Masking
from ...api.option_arrays import host_option
from ...api.options import DEFAULTS, SCALARS, Options, parse_options
from ...api.tensors import HostTensor, Tensor
from ...errors import InvalidRequest

BY_HEAD, BY_SEQUENCE = ("alibi", "sinks"), ("mask", "depths", "blocks")
ARRAY_DTYPES = {"mask": ["bool", "float32"], "depths": ["int32"], "blocks": ["bool"]}
ARRAY_DTYPES |= {name: ["float32"] for name in BY_HEAD}


def encode_options(options: Options, arrays: list[np.ndarray]) -> dict[str, Any]:
    """Returns the map for the header, and appends the options' arrays to `arrays`."""
    fields = {key: value for key in SCALARS if (value := getattr(options, key)) != getattr(DEFAULTS, key)}
    if not options.has_arrays:
        return fields

    def send(_: str, array: Tensor) -> Tensor:
        arrays.append(host_option(array))
        return array

    options.with_arrays(send)
    maskings = [[*map(bool, masking[:3]), masking.block_size, masking.earlier] for masking in options.maskings]
    return fields | {key: True for key in BY_HEAD if getattr(options, key)} | {"sights": maskings}


def decode_options(fields: dict[str, Any], tensors: Iterator[HostTensor], sequences: int) -> Options:
    checks.known_keywords("option", fields, (*SCALARS, *BY_HEAD, "sights"))

    def take(name: str, present: Any) -> HostTensor | None:
        if not checks.flag(name, present):
            return None
        tensor = next(tensors, None)
        if tensor is None or tensor.array.dtype.name not in ARRAY_DTYPES[name]:
            raise InvalidRequest(f"{name} needs an array of {' or '.join(ARRAY_DTYPES[name])}")
        return tensor

    def masking(entry: Any) -> Masking:
        if type(entry) is not list or len(entry) != 5:
            raise InvalidRequest("each entry of sights must be [mask, depths, blocks, block size, earlier]")
        mask, depths, blocks = map(take, BY_SEQUENCE, entry)
        size, earlier = checks.integer("block size", entry[3], 1, MAX_TOKENS), entry[4]
        return Masking(mask, depths, blocks, size, checks.integer("earlier", earlier, 0, MAX_TOKENS // 2))

    options = parse_options({key: fields[key] for key in SCALARS if key in fields})
    alibi, sinks = (take(name, fields.get(name, False)) for name in BY_HEAD)
    maskings = fields.get("sights", [])
    if type(maskings) is not list or len(maskings) not in (0, sequences):
        raise InvalidRequest("sights must be empty or have one entry per sequence")
    return options._replace(alibi=alibi, sinks=sinks, maskings=tuple(map(masking, maskings)))
