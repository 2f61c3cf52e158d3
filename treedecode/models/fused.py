"""One step of a Llama-like model for a few tokens, in five kernels a layer. It reads the stock modules' weights."""

from collections.abc import Callable
from typing import Any

import torch

from ..kernels import abi
from ..kernels.cuda.product import GATED, PLAIN, QKV, RESIDUAL, ModelKernels, Operands, ProductShape

Attend = Callable[[int, Any, Any, Any], Any]  # It takes a layer's index, and its q, k and v as [tokens, heads, dim].
FLOAT32 = abi.DTYPE_CODES["float32"]


def _address(tensor: Any) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class FusedModel:
    """The model must have passed `recognition.why_not_fused`. Nothing here waits for the GPU."""

    def __init__(self, model: Any, tokens: int) -> None:
        self._model, self._tokens, self._kernels = model, tokens, ModelKernels()
        self._dtype = abi.DTYPE_CODES[str(model.dtype).removeprefix("torch.")]
        self._cut, partition = getattr(model, "cut", None), getattr(model, "partition", None)
        self._group = partition and partition.gpu_group
        self._states = torch.empty(
            tokens, abi.sum_width(model.config.hidden_size), device=model.device, dtype=torch.float32
        )
        rotary = model.model.rotary_emb
        self._frequencies = rotary.inv_freq.float()
        self._scaling = torch.full_like(self._frequencies, rotary.attention_scaling)

    def __call__(self, tokens: Any, positions: Any, attend: Attend) -> Any:
        """`tokens` and `positions` are [tokens, 1]. Returns the logits [tokens, vocabulary]."""
        decoder, self._stream = self._model.model, torch.cuda.current_stream().cuda_stream
        hidden = decoder.embed_tokens(tokens)[:, 0]
        rotations = torch.polar(self._scaling, positions * self._frequencies)
        for index, layer in enumerate(decoder.layers):
            attended = attend(index, *self._project(hidden, layer, rotations)).flatten(1)
            first = self._cut.share.of_own_heads(attended.shape[1]).start if self._cut else 0
            self._add_product(hidden, layer.self_attn.o_proj, attended[:, first:])
            if hasattr(layer.mlp, "experts"):
                self._add_experts(hidden, layer.post_attention_layernorm, layer.mlp)
            else:
                gated = self._gated(hidden, layer.post_attention_layernorm, layer.mlp)
                self._add_product(hidden, layer.mlp.down_proj, gated)
        return self._logits(hidden)

    def _normed_product(
        self, kind: int, x: Any, norm: Any, linears: list[Any], y: Any, head_dim: int = 2, rotations: Any = None
    ) -> None:
        weights, biases = ([getattr(linear, name, None) for linear in linears] for name in ("weight", "bias"))
        matrices = tuple(map(_address, weights)), tuple(map(_address, biases)), tuple(map(len, weights))  # type: ignore[arg-type]
        target = y.data_ptr(), y.stride(0), FLOAT32 if y.dtype == torch.float32 else self._dtype
        operands = Operands(
            *matrices, x.data_ptr(), x.stride(0), *target, norm.weight.data_ptr(), norm.variance_epsilon
        )
        shape = ProductShape(kind, self._dtype, x.shape[1], self._tokens, True, head_dim)
        self._kernels.product(self._stream, shape, operands._replace(rotations=_address(rotations)))

    def _plain_product(self, x: Any, norm: Any, linear: Any, y: Any) -> None:
        self._normed_product(PLAIN, x, norm, [linear], y)

    def _gated(self, hidden: Any, norm: Any, mlp: Any) -> Any:
        gated = hidden.new_empty(self._tokens, len(mlp.gate_proj.weight))
        self._normed_product(GATED, hidden, norm, [mlp.gate_proj, mlp.up_proj], gated)
        return gated

    def _project(self, hidden: Any, layer: Any, rotations: Any) -> list[Any]:
        attention, dim = layer.self_attn, layer.self_attn.head_dim
        linears, has_norms = [attention.q_proj, attention.k_proj, attention.v_proj], hasattr(attention, "q_norm")
        heads = [len(linear.weight) // dim for linear in linears]
        qkv = hidden.new_empty(self._tokens, sum(heads), dim)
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
        self._add(hidden, shape, linear.weight, linear.bias, x)

    def _add(self, hidden: Any, shape: ProductShape, weight: Any, bias: Any, x: Any, routes: Any = None) -> None:
        """With cut weights the product goes straight into the sum, in float32, and that writes `hidden`."""
        size, group, address = hidden.shape[1], self._group, hidden.data_ptr()
        states = group.states_address if group and group.peers else self._states.data_ptr()
        target = (states, abi.sum_width(size), FLOAT32) if group else (address, size, self._dtype)
        operands = Operands((_address(weight),), (_address(bias),), (size,), x.data_ptr(), x.stride(0), *target)
        residual = 0 if group and group.host.topology.rank else address
        operands = operands._replace(residual=residual, routes=_address(routes), as_states=bool(group))
        self._kernels.product(self._stream, shape, operands)
        if group:
            group.merge_from(self._stream, states, self._tokens, abi.sum_width(size), (address, 0, self._dtype, size))

    def _add_experts(self, hidden: Any, norm: Any, mlp: Any) -> None:
        (count, size, inner), top_k, gate_up = mlp.experts.down_proj.shape, mlp.gate.top_k, mlp.experts.gate_up_proj
        logits = hidden.new_empty(self._tokens, count, dtype=torch.float32)
        routes, gated = logits.new_empty(self._tokens, top_k, 2), hidden.new_empty(self._tokens, top_k * inner)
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
        self._add(hidden, shape, mlp.experts.down_proj, None, gated, routes)

    def _logits(self, hidden: Any) -> Any:
        model, vocabulary = self._model, self._model.config.vocab_size
        logits = (hidden.new_zeros if self._cut else hidden.new_empty)(self._tokens, vocabulary)
        first = self._cut.share.of_width(vocabulary).start if self._cut else 0
        self._plain_product(hidden, model.model.norm, model.lm_head, logits[:, first:])
        return self._cut.all_sum(logits) if self._cut else logits
