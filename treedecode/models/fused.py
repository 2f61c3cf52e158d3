"""One step of a Llama-like model for a few tokens, in five kernels a layer. It reads the stock modules' weights."""

from collections.abc import Callable
from typing import Any

import torch

from ..kernels import abi
from ..kernels.product import GATED, PLAIN, QKV, RESIDUAL, Operands, ProductShape

Attend = Callable[[int, Any, Any, Any], Any]  # It takes a layer's index, and its q, k and v as [tokens, heads, dim].
FLOAT32 = abi.DTYPE_CODES["float32"]


def _address(tensor: Any) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def dtype_code(tensor_or_model: Any) -> int:
    return abi.DTYPE_CODES[str(tensor_or_model.dtype).removeprefix("torch.")]


class FusedStep:
    """What the steps of both devices share. The model must have passed `recognition.why_not_fused`."""

    _stream: Any  # The kernels are queued on this.

    def __init__(self, model: Any, tokens: int, kernels: Any) -> None:
        self._model, self._tokens, self._kernels, self._dtype = model, tokens, kernels, dtype_code(model)
        self._cut: Any = getattr(model, "cut", None)
        rotary = model.model.rotary_emb
        self._frequencies, self._scaling = rotary.inv_freq.float(), rotary.attention_scaling

    def _new(self, *shape: int, dtype: Any = None) -> Any:
        """Returns an empty tensor [tokens, *shape]."""
        return torch.empty(self._tokens, *shape, dtype=dtype or self._model.dtype, device=self._model.device)

    def _own_logits(self, hidden: Any, rotations: Any, attend: Attend) -> Any:
        """With cut weights, the logits of the other ranks are zeros."""
        model = self._model
        vocabulary = model.config.vocab_size if self._cut else len(model.lm_head.weight)  # A user may have replaced it.
        for index, layer in enumerate(model.model.layers):
            attended = attend(index, *self._project(hidden, layer, rotations)).flatten(1)
            first = self._cut.share.of_own_heads(attended.shape[1]).start if self._cut else 0
            self._add_product(hidden, layer.self_attn.o_proj, attended[:, first:])
            if hasattr(layer.mlp, "experts"):
                self._add_experts(hidden, layer.post_attention_layernorm, layer.mlp)
            else:
                gated = self._gated(hidden, layer.post_attention_layernorm, layer.mlp)
                self._add_product(hidden, layer.mlp.down_proj, gated)
        logits = self._new(vocabulary).zero_() if self._cut else self._new(vocabulary)
        first = self._cut.share.of_width(vocabulary).start if self._cut else 0
        self._plain_product(hidden, model.model.norm, model.lm_head, logits[:, first:])
        return logits

    def _normed_product(
        self, kind: int, x: Any, norm: Any, linears: list[Any], y: Any, head_dim: int = 2, rotations: Any = None
    ) -> None:
        weights, biases = ([getattr(linear, name, None) for linear in linears] for name in ("weight", "bias"))
        matrices = tuple(map(_address, weights)), tuple(map(_address, biases)), tuple(map(len, weights))  # type: ignore[arg-type]
        target = y.data_ptr(), y.stride(0), dtype_code(y)
        operands = Operands(
            *matrices, x.data_ptr(), x.stride(0), *target, norm.weight.data_ptr(), norm.variance_epsilon
        )
        shape = ProductShape(kind, self._dtype, x.shape[1], self._tokens, True, head_dim)
        self._kernels.product(self._stream, shape, operands._replace(rotations=_address(rotations)))

    def _plain_product(self, x: Any, norm: Any, linear: Any, y: Any) -> None:
        self._normed_product(PLAIN, x, norm, [linear], y)

    def _gated(self, hidden: Any, norm: Any, mlp: Any) -> Any:
        gated = self._new(len(mlp.gate_proj.weight))
        self._normed_product(GATED, hidden, norm, [mlp.gate_proj, mlp.up_proj], gated)
        return gated

    def _project(self, hidden: Any, layer: Any, rotations: Any) -> list[Any]:
        attention, dim = layer.self_attn, layer.self_attn.head_dim
        linears, has_norms = [attention.q_proj, attention.k_proj, attention.v_proj], hasattr(attention, "q_norm")
        heads = [len(linear.weight) // dim for linear in linears]
        qkv = self._new(sum(heads), dim)
        self._normed_product(QKV, hidden, layer.input_layernorm, linears, qkv, dim, None if has_norms else rotations)
        if has_norms:  # They need a whole head, which is more than one thread block of the product computes.
            self._norm_and_rotate(qkv, heads, attention, rotations)
        return qkv.split(heads, dim=1)

    def _norm_and_rotate(self, qkv: Any, heads: list[int], attention: Any, rotations: Any) -> None:
        norms = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        gains, epsilon = [norm.weight.data_ptr() for norm in norms] or [0, 0], norms[0].variance_epsilon if norms else 0
        fields = qkv.data_ptr(), *gains, rotations.data_ptr(), heads[0], qkv.stride(0), epsilon
        self._kernels.head_norm(self._stream, self._dtype, qkv.shape[2], (heads[0] + heads[1], self._tokens), *fields)

    def _add_product(self, hidden: Any, linear: Any, x: Any) -> None:
        shape = ProductShape(RESIDUAL, self._dtype, linear.weight.shape[1], self._tokens)
        self._add(hidden, shape, self._onto(hidden, linear.weight, linear.bias, x))

    def _onto(self, hidden: Any, weight: Any, bias: Any, x: Any) -> Operands:
        """Describes a product that is added to `hidden`."""
        size, address = hidden.shape[1], hidden.data_ptr()
        matrix = (_address(weight),), (_address(bias),), (size,)
        return Operands(*matrix, x.data_ptr(), x.stride(0), address, size, self._dtype, residual=address)

    def _add(self, hidden: Any, shape: ProductShape, operands: Operands) -> None:
        """Each device has its own way to sum this product over the ranks, if the weights are cut."""
        self._kernels.product(self._stream, shape, operands)

    def _add_experts(self, hidden: Any, norm: Any, mlp: Any) -> None:
        (count, size, inner), top_k, gate_up = mlp.experts.down_proj.shape, mlp.gate.top_k, mlp.experts.gate_up_proj
        logits = self._new(count, dtype=torch.float32)
        routes, gated = self._new(top_k, 2, dtype=torch.float32), self._new(top_k * inner)
        self._plain_product(hidden, norm, mlp.gate, logits)
        fields = logits.data_ptr(), routes.data_ptr(), mlp.gate.norm_topk_prob
        self._kernels.route(self._stream, self._tokens, count, top_k, *fields)
        matrices = (gate_up.data_ptr(), gate_up[:, inner:].data_ptr()), (0,), (inner, inner)
        operands = Operands(*matrices, hidden.data_ptr(), size, gated.data_ptr(), inner, self._dtype)
        operands = operands._replace(
            gain=norm.weight.data_ptr(), epsilon=norm.variance_epsilon, routes=routes.data_ptr()
        )
        shape = ProductShape(GATED, self._dtype, size, self._tokens, True, top_k=top_k)
        self._kernels.product(self._stream, shape, operands)
        shape = ProductShape(RESIDUAL, self._dtype, top_k * inner, self._tokens, top_k=top_k)
        operands = self._onto(hidden, mlp.experts.down_proj, None, gated)
        self._add(hidden, shape, operands._replace(routes=routes.data_ptr()))
