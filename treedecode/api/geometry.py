"""The shape of a sequence's cache, and how much of it fits one slice."""

import functools
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from .. import checks
from ..errors import InvalidRequest
from ..kernels import abi
from ..kernels.layout import Layout, shared_layout
from .tensors import Tensor, as_tensor

CACHE_DTYPES = ("float32", "float16", "bfloat16", "int8", "float8_e4m3")
MAX_HEADS = 1024
MAX_LAYERS = 4096
MAX_TOKENS = 1 << 30


@dataclass(frozen=True)
class Geometry:
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: str
    layers: int
    values_in_keys: bool = False
    retain: tuple[int | None, ...] | None = None  # by layer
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
        values_in_keys, layers = (
            checks.flag("values_in_keys", values_in_keys),
            checks.integer("layers", layers, 1, MAX_LAYERS),
        )
        most_key, most_value = abi.MAX_LATENT_DIMS if values_in_keys else (abi.MAX_DIM, abi.MAX_DIM)
        head_dim = checks.integer("head_dim", head_dim, 1, most_key)
        most_value = min(most_value, head_dim) if values_in_keys else most_value
        return cls(
            checks.integer("kv_heads", kv_heads, 1, MAX_HEADS),
            head_dim,
            checks.integer("value_dim", head_dim if value_dim is None else value_dim, 1, most_value),
            _dtype_name(dtype),
            layers,
            values_in_keys,
            None if retain is None else _retained(retain, layers),
            checks.flag("reproducible", reproducible),
        )

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Geometry":
        """Passes over fields that a later service may have added."""
        return cls.parse(**{name: value for name, value in fields.items() if name in cls.__dataclass_fields__})

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @functools.cached_property
    def layout(self) -> Layout:
        return shared_layout(
            self.dtype, self.kv_heads, self.head_dim, self.value_dim, self.values_in_keys, self.reproducible
        )

    @functools.cached_property
    def step_rows(self) -> int:
        """How many query tokens times query heads one step can take."""
        return abi.STEP_STATE_BYTES // (4 * (max(self.layout.stored_dims) + abi.STATE_TRAILER))

    @functools.cached_property
    def chunk_tokens(self) -> int:
        """How many tokens one slice of an append or a read can take."""
        return abi.CHUNK_BYTES // (4 * self.kv_heads * (self.head_dim + self.value_dim))

    @property
    def read_dtype(self) -> np.dtype:
        return abi.NUMPY_DTYPES["float32" if self.layout.quantized else self.dtype]

    def check_layer(self, layer: Any) -> int:
        return checks.integer("layer", layer, 0, self.layers - 1)

    def check_queries(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 3 or shape[2] != self.head_dim:
            raise InvalidRequest(f"q must have shape [tokens, q_heads, {self.head_dim}], not {list(shape)}")
        if shape[1] % self.kv_heads or not 0 < shape[1] <= MAX_HEADS:
            raise InvalidRequest(
                f"q has {shape[1]} heads, which must be a multiple of the {self.kv_heads} KV heads, "
                f"from {self.kv_heads} to {MAX_HEADS}"
            )

    def values(self, k: Any, v: Any) -> Tensor:
        """The values that come with keys. Those that lie in the keys travel as an array of no dims."""
        if not self.values_in_keys:
            return as_tensor("v", v)
        if v is not None:
            raise InvalidRequest("v must be None: this sequence has values_in_keys")
        return as_tensor("k", k[..., :0] if as_tensor("k", k).shape else k)

    def check_tokens(self, k_shape: tuple[int, ...], v_shape: tuple[int, ...]) -> None:
        if k_shape[1:] != (self.kv_heads, self.head_dim):
            raise InvalidRequest(f"k must have shape [tokens, {self.kv_heads}, {self.head_dim}], not {list(k_shape)}")
        if v_shape != (k_shape[0], self.kv_heads, 0 if self.values_in_keys else self.value_dim):
            raise InvalidRequest(
                f"v must have shape [{k_shape[0]}, {self.kv_heads}, {self.value_dim}] to match k, not {list(v_shape)}"
            )


def _retained(retain: Any, layers: int) -> tuple[int | None, ...]:
    if (by_layer := checks.entries("retain", retain)) is None:
        by_layer = [retain] * layers
    if len(by_layer) != layers:
        raise InvalidRequest(f"retain must be one number or one for each of {layers} layers, not {len(by_layer)}")
    return tuple(None if count is None else checks.integer("retain", count, 1, MAX_TOKENS) for count in by_layer)


def _dtype_name(dtype: Any) -> str:
    """Takes a name, or a NumPy, ml_dtypes, CuPy or torch dtype."""
    try:
        name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    except (RuntimeError, ValueError):  # A huge integer cannot be printed.
        name = checks.shown(dtype)
    return checks.choice("dtype", "float8_e4m3" if name == "float8_e4m3fn" else name, CACHE_DTYPES)
