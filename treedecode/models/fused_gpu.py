"""The fused step on a GPU. Nothing here waits for the GPU, so a CUDA graph can hold it."""

from typing import Any

import torch

from ..kernels import abi
from ..kernels.cuda.product import model_kernels
from ..kernels.product import Operands, ProductShape
from .fused import FLOAT32, Attend, FusedStep


class GpuStep(FusedStep):
    def __init__(self, model: Any, tokens: int) -> None:
        super().__init__(model, tokens, model_kernels(model.device.index))
        partition = getattr(model, "partition", None)
        self._group = partition and partition.gpu_group
        self._states = self._new(abi.sum_width(model.config.hidden_size), dtype=torch.float32)

    def __call__(self, tokens: Any, positions: Any, attend: Attend) -> Any:
        """`tokens` and `positions` are int64 [tokens, 1]. Returns the logits [tokens, vocabulary]."""
        self._stream = torch.cuda.current_stream().cuda_stream
        logits = self._own_logits(*self._inputs(tokens, positions), attend)
        return self._cut.all_sum(logits) if self._cut else logits

    def _inputs(self, tokens: Any, positions: Any) -> tuple[Any, Any]:
        """Returns the hidden states, and RoPE's rotations."""
        embedding, half_head = self._model.model.embed_tokens, len(self._frequencies)
        hidden, rotations = self._new(embedding.embedding_dim), self._new(half_head, dtype=torch.complex64)
        cut_rows = self._cut.slices["model.embed_tokens.weight"].ranges if self._cut else ()
        own = cut_rows[0] if cut_rows else range(len(embedding.weight))
        arrays = tokens.contiguous(), positions.contiguous(), embedding.weight, self._frequencies, hidden, rotations
        sizes = own.start, own.stop, embedding.num_embeddings, hidden[0].nbytes // 16
        fields = *(array.data_ptr() for array in arrays), *sizes, self._scaling
        self._kernels.embed(self._stream, self._dtype, 2 * half_head, self._tokens, *fields)
        return self._cut.all_sum(hidden) if cut_rows else hidden, rotations

    def _add(self, hidden: Any, shape: ProductShape, operands: Operands) -> None:
        """With cut weights the product goes straight into the sum, in float32, and that writes `hidden`."""
        if not (group := self._group):
            super()._add(hidden, shape, operands)
            return
        size, address = hidden.shape[1], hidden.data_ptr()
        states, width = group.states_address if group.peers else self._states.data_ptr(), abi.sum_width(size)
        residual = 0 if group.host.topology.rank else address
        operands = operands._replace(y=states, y_stride=width, y_dtype=FLOAT32, residual=residual, as_states=True)
        self._kernels.product(self._stream, shape, operands)
        group.merge_from(self._stream, states, self._tokens, width, (address, 0, self._dtype, size))
