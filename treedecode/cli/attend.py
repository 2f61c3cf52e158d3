"""`treedecode attend` computes attention for the tensors in a file."""

import zipfile
import zlib
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import safetensors
import safetensors.numpy
import typer

from ..api.geometry import Geometry
from ..api.options import parse_options
from ..api.tensors import KERNEL_DTYPES, as_tensor
from ..errors import InvalidRequest
from ..kernels.abi import NUMPY_DTYPES
from ..service.spawn import spawn
from . import flags
from .output import check_writable, err, out

READ_ERRORS = OSError, ValueError, TypeError, AttributeError, EOFError, zipfile.BadZipFile, zlib.error


def attend(
    file: Annotated[Path, typer.Argument(help="An .npz or .safetensors file with q, k, v and optionally scale.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npy file to write.")],
    ranks: flags.Ranks = 2,
    causal: Annotated[bool, typer.Option(help="Mask causally, with the queries as the last tokens.")] = True,
    device: flags.Device = "auto",
    cache_size: flags.CacheSize = None,
) -> None:
    """Compute attention for the tensors in a file, each shaped (tokens, heads, dim), cached in their own precision."""
    arrays = _load(file)
    q, k, v = _operands(file, arrays)
    scale = arrays.get("scale")
    if scale is not None and scale.size == 1:
        scale = scale.reshape(())
    options: dict[str, Any] = {"causal": causal, "scale": scale}
    parse_options(options)
    geometry = Geometry.parse(k.shape[1], k.shape[2], _cache_dtype(k, v), value_dim=v.shape[2])
    geometry.shapes[0].check_tokens(k.shape, v.shape)
    geometry.shapes[0].check_queries(q.shape)
    if output.exists() and output.samefile(file):
        raise InvalidRequest(f"the output {output} is the input file: choose another")
    check_writable(output)

    with spawn(ranks, device=device, cache_size=cache_size) as store:
        seq = store.create(**geometry.as_dict())
        seq.append(k, v)
        # .npy has no bfloat16, and float32 holds every bfloat16 value exactly.
        result = seq.attend(q if q.dtype.kind == "f" else q.astype(np.float32), **options)
    try:
        with output.open("wb") as stream:
            np.save(stream, result)
    except OSError as error:
        raise InvalidRequest(f"cannot write {output}: {error.strerror}") from error
    out.print(
        f"wrote {output}: {result.dtype} {list(result.shape)}, over {len(k):,} {geometry.dtype} tokens", soft_wrap=True
    )


def _load(file: Path) -> dict[str, np.ndarray]:
    suffix = file.suffix.lower()
    if suffix not in (".npz", ".safetensors"):
        raise InvalidRequest(f"{file} must be an .npz or a .safetensors file")
    try:
        if suffix == ".safetensors":
            return safetensors.numpy.load_file(file)
        with file.open("rb") as stream:
            return dict(np.lib.npyio.NpzFile(stream))
    except (*READ_ERRORS, safetensors.SafetensorError) as error:
        raise InvalidRequest(f"cannot read {file}: {error}") from error


def _operands(file: Path, arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
    if missing := [name for name in "qkv" if name not in arrays]:
        raise InvalidRequest(f"{file} lacks {', '.join(missing)}: it must hold q, k and v, and holds {sorted(arrays)}")
    if unused := sorted(set(arrays) - {"q", "k", "v", "scale"}):
        err.print(f"warning: only q, k, v and scale are used, and {file} also holds {unused}", soft_wrap=True)
    for name in "qkv":
        array = arrays[name]
        if array.dtype == np.dtype("V2"):
            raise InvalidRequest(f"{name} was saved as raw 2-byte items, as .npz does to bfloat16: use .safetensors")
        if len(as_tensor(name, array).shape) != 3:
            raise InvalidRequest(f"{name} must have shape [tokens, heads, dim], not {list(array.shape)}")
        if not np.isfinite(array).all():
            err.print(f"warning: {name} holds inf or NaN, and so will the result")
    return [arrays[name].astype(arrays[name].dtype.newbyteorder("="), copy=False) for name in "qkv"]


def _cache_dtype(k: np.ndarray, v: np.ndarray) -> str:
    if NUMPY_DTYPES["float64"] in (k.dtype, v.dtype):
        err.print("note: float64 keys and values are cached as float32, the widest cache there is")
    return KERNEL_DTYPES[k.dtype] if k.dtype == v.dtype and k.itemsize == 2 else "float32"
