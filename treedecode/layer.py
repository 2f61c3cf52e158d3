"""A multi-head attention layer for model code of one's own, in NumPy or CuPy."""

from collections.abc import Callable
from typing import Any

from .api.sequence import Sequence
from .errors import InvalidRequest


class MultiHeadAttention:
    """Projects hidden states, attends over one layer of `seq`, and projects back.

    The weights are matrices [inputs, outputs] that multiply from the right, with a head's dims side by side.
    `rotate(x, start)` may encode positions: it gets queries or keys [tokens, heads, head_dim] and the first's position.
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
        self._width, self._q_heads = w_q.shape[0], max(w_q.shape[1] // (seq.head_dim * seq.kv_heads), 1) * seq.kv_heads
        shapes = {
            "w_q": (self._width, self._q_heads * seq.head_dim),
            "w_k": (self._width, seq.kv_heads * seq.head_dim),
            "w_v": (self._width, seq.kv_heads * seq.value_dim),
            "w_o": (self._q_heads * seq.value_dim, w_o.shape[1]),
        }
        for (what, shape), weights in zip(shapes.items(), self._weights, strict=True):
            if tuple(weights.shape) != shape:
                raise InvalidRequest(f"{what} must have shape {list(shape)} for {seq}, not {list(weights.shape)}")

    def __call__(self, hidden: Any, **options: Any) -> Any:
        """Appends the tokens of `hidden` [tokens, inputs], and returns their outputs. `options` are `decode`'s."""
        seq, (w_q, w_k, w_v, w_o) = self._seq, self._weights
        if getattr(hidden, "ndim", None) != 2 or hidden.shape[1] != self._width:
            raise InvalidRequest(f"hidden must be an array of shape [tokens, {self._width}]")
        tokens = len(hidden)
        q = (hidden @ w_q).reshape(tokens, self._q_heads, seq.head_dim)
        k = (hidden @ w_k).reshape(tokens, seq.kv_heads, seq.head_dim)
        v = (hidden @ w_v).reshape(tokens, seq.kv_heads, seq.value_dim)
        if self._rotate:
            start = seq.length(self._layer)
            q, k, options = self._rotate(q, start), self._rotate(k, start), {"at": start} | options
        result = seq.decode(q, k, v, self._layer, **options)
        out, *lse = result if isinstance(result, tuple) else (result,)
        out = out.reshape(tokens, len(w_o)) @ w_o
        return (out, *lse) if lse else out
