"""The shape of a sequence's cache, and how much of it one operation can carry."""

import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from .. import checks
from ..errors import InvalidRequest
from ..kernels import abi
from ..kernels.layout import Layout, shared_layout
from .tensors import Tensor, as_tensor

CACHE_DTYPES = ("float32", "float16", "bfloat16", "int8", "float8_e4m3")
MAX_HEADS = 1024
MAX_LAYERS = 4096
MAX_TOKENS = 1 << 30
PerLayer = int | tuple[int, ...]  # It is a tuple only if the layers differ.


class LayerShape:
    """Holds a layer's head count, dims and size limits. Equal shapes share one object, so `is` compares them."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.kv_heads, self.head_dim, self.value_dim = layout.kv_heads, layout.head_dim, layout.value_dim
        self.read_dtype = abi.NUMPY_DTYPES["float32" if layout.quantized else layout.dtype]
        # These limit the rows (query tokens times query heads) of a step, and the tokens of an append or a read.
        self.step_rows = abi.STEP_STATE_BYTES // (4 * (max(layout.stored_dims) + abi.STATE_TRAILER))
        self.chunk_tokens = abi.CHUNK_BYTES // (4 * self.kv_heads * (self.head_dim + self.value_dim))

    def check_queries(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 3 or shape[2] != self.head_dim:
            raise InvalidRequest(f"q must have shape [tokens, q_heads, {self.head_dim}], not {list(shape)}")
        if shape[1] % self.kv_heads or not 0 < shape[1] <= MAX_HEADS:
            raise InvalidRequest(
                f"q has {shape[1]} heads, which must be a multiple of the {self.kv_heads} KV heads, "
                f"from {self.kv_heads} to {MAX_HEADS}"
            )

    def values(self, k: Any, v: Any) -> Tensor:
        """Returns `v` as a tensor. With `values_in_keys`, it returns a placeholder whose last axis is empty."""
        if not self.layout.values_in_keys:
            return as_tensor("v", v)
        if v is not None:
            raise InvalidRequest("v must be None: this sequence has values_in_keys")
        return as_tensor("k", k[..., :0] if as_tensor("k", k).shape else k)

    def check_tokens(self, k_shape: tuple[int, ...], v_shape: tuple[int, ...]) -> None:
        if k_shape[1:] != (self.kv_heads, self.head_dim):
            raise InvalidRequest(f"k must have shape [tokens, {self.kv_heads}, {self.head_dim}], not {list(k_shape)}")
        if v_shape != (k_shape[0], self.kv_heads, 0 if self.layout.values_in_keys else self.value_dim):
            raise InvalidRequest(
                f"v must have shape [{k_shape[0]}, {self.kv_heads}, {self.value_dim}] to match k, not {list(v_shape)}"
            )


shape_of = functools.cache(LayerShape)


@dataclass(frozen=True)
class Geometry:
    kv_heads: PerLayer
    head_dim: PerLayer
    value_dim: PerLayer
    dtype: str
    layers: int
    values_in_keys: bool = False
    retain: tuple[int | None, ...] | None = None  # It has one entry per layer.
    reproducible: bool = False

    @classmethod
    def parse(
        cls,
        kv_heads: Any = None,
        head_dim: Any = None,
        dtype: Any = None,
        layers: Any = 1,
        value_dim: Any = None,
        values_in_keys: Any = False,
        retain: Any = None,
        reproducible: Any = False,
    ) -> "Geometry":
        values_in_keys = checks.flag("values_in_keys", values_in_keys)
        layers = checks.integer("layers", layers, 1, MAX_LAYERS)
        most_key, most_value = abi.MAX_LATENT_DIMS if values_in_keys else (abi.MAX_DIM, abi.MAX_DIM)

        def sizes(what: str, given: Any, limits: list[int]) -> list[int]:
            return [
                checks.integer(what, n, 1, most) for n, most in zip(_by_layer(what, given, layers), limits, strict=True)
            ]

        keys = sizes("head_dim", head_dim, [most_key] * layers)
        heads = sizes("kv_heads", kv_heads, [MAX_HEADS] * layers)
        value_limits = [min(most_value, dim) if values_in_keys else most_value for dim in keys]
        values = sizes("value_dim", keys if value_dim is None else value_dim, value_limits)
        if retain is not None:
            counts = _by_layer("retain", retain, layers)
            retain = tuple(
                None if count is None else checks.integer("retain", count, 1, MAX_TOKENS) for count in counts
            )
        reproducible = checks.flag("reproducible", reproducible)
        return cls(
            _collapse_if_uniform(heads),
            _collapse_if_uniform(keys),
            _collapse_if_uniform(values),
            _dtype_name(dtype),
            layers,
            values_in_keys,
            retain,
            reproducible,
        )

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Geometry":
        """Ignores fields that a later version of the service may have added."""
        return cls.parse(**{name: value for name, value in fields.items() if name in cls.__dataclass_fields__})

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @functools.cached_property
    def shapes(self) -> list[LayerShape]:
        sizes = (_by_layer("", size, self.layers) for size in (self.kv_heads, self.head_dim, self.value_dim))
        kind = self.values_in_keys, self.reproducible
        return [shape_of(shared_layout(self.dtype, *dims, *kind)) for dims in zip(*sizes, strict=True)]

    @functools.cached_property
    def alike_layers(self) -> list[tuple[int, ...]]:
        """Groups the layers by shape and by how many tokens they retain. Each group can share a page table."""
        groups: dict[Any, list[int]] = {}
        for layer, shape in enumerate(self.shapes):
            groups.setdefault((shape, self.retain and self.retain[layer]), []).append(layer)
        return list(map(tuple, groups.values()))

    def with_heads(self, change: Callable[[int], int]) -> "Geometry":
        return replace(self, kv_heads=_collapse_if_uniform([change(shape.kv_heads) for shape in self.shapes]))

    def check_layer(self, layer: Any) -> int:
        return checks.integer("layer", layer, 0, self.layers - 1)


def _by_layer(what: str, given: Any, layers: int) -> list[Any]:
    if (values := checks.entries(what, given)) is None:
        values = [given] * layers
    if len(values) != layers:
        raise InvalidRequest(f"{what} must be one number or one for each of {layers} layers, not {len(values)}")
    return values


def _collapse_if_uniform(sizes: list[int]) -> PerLayer:
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


def _dtype_name(dtype: Any) -> str:
    """Takes a name, or a NumPy, ml_dtypes, CuPy or torch dtype."""
    try:
        name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    except (RuntimeError, ValueError):  # A huge integer cannot be printed.
        name = checks.shown(dtype)
    return checks.choice("dtype", "float8_e4m3" if name == "float8_e4m3fn" else name, CACHE_DTYPES)
