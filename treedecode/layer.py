"""A multi-head attention layer for model code of one's own, in NumPy or CuPy."""

from collections.abc import Callable
from typing import Any

from .api.sequence import Sequence
from .errors import InvalidRequest


class MultiHeadAttention:
    """Projects hidden states, attends over one layer of `seq`, and projects back.

    The weights are matrices [inputs, outputs] that multiply from the right, with each head's dims adjacent.
    `rotate(x, start)` may encode positions: x is q or k as [tokens, heads, head_dim], from position `start` on.
    """

    def __init__(
        self,
        seq: Sequence,
        w_q: Any,
        w_k: Any,
        w_v: Any,
        w_o: Any,
        *,
        layer: int = 0,
        rotate: Callable[[Any, int], Any] | None = None,
    ) -> None:
        self._seq, self._layer, self._rotate = seq, seq._geometry.check_layer(layer), rotate
        self._weights = w_q, w_k, w_v, w_o
        if seq.values_in_keys:
            raise InvalidRequest("this layer projects its values, so its sequence cannot have values_in_keys")
        if any(getattr(weights, "ndim", None) != 2 for weights in self._weights):
            raise InvalidRequest("w_q, w_k, w_v and w_o must be matrices [inputs, outputs]")
        self._shape = shape = seq._shapes[self._layer]
        self._width = w_q.shape[0]
        self._q_heads = max(w_q.shape[1] // (shape.head_dim * shape.kv_heads), 1) * shape.kv_heads
        shapes = {
            "w_q": (self._width, self._q_heads * shape.head_dim),
            "w_k": (self._width, shape.kv_heads * shape.head_dim),
            "w_v": (self._width, shape.kv_heads * shape.value_dim),
            "w_o": (self._q_heads * shape.value_dim, w_o.shape[1]),
        }
        for (what, wanted), weights in zip(shapes.items(), self._weights, strict=True):
            if tuple(weights.shape) != wanted:
                raise InvalidRequest(f"{what} must have shape {list(wanted)} for {seq}, not {list(weights.shape)}")

    def __call__(self, hidden: Any, **options: Any) -> Any:
        """Appends the tokens of `hidden` [tokens, inputs], and returns their outputs. `options` are `decode`'s."""
        seq, shape, (w_q, w_k, w_v, w_o) = self._seq, self._shape, self._weights
        if getattr(hidden, "ndim", None) != 2 or hidden.shape[1] != self._width:
            raise InvalidRequest(f"hidden must be an array of shape [tokens, {self._width}]")
        tokens = len(hidden)
        q = (hidden @ w_q).reshape(tokens, self._q_heads, shape.head_dim)
        k = (hidden @ w_k).reshape(tokens, shape.kv_heads, shape.head_dim)
        v = (hidden @ w_v).reshape(tokens, shape.kv_heads, shape.value_dim)
        if self._rotate:
            start = seq.length(self._layer)
            q, k, options = self._rotate(q, start), self._rotate(k, start), {"at": start} | options
        result = seq.decode(q, k, v, self._layer, **options)
        out, *lse = result if isinstance(result, tuple) else (result,)
        out = out.reshape(tokens, len(w_o)) @ w_o
        return (out, *lse) if lse else out
