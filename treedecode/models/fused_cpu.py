"""The fused step on CPUs. As a CUDA graph would, it records the calls of its layers once, and then repeats them."""

from collections.abc import Callable
from typing import Any

import torch

from ..kernels.cpu.product import RecordedKernels
from ..kernels.product import Operands, ProductShape
from .fused import FLOAT32, Attend, FusedStep


class CpuStep:
    """It takes any number of tokens, and keeps a recording for each."""

    def __init__(self, model: Any, instruction_set: str, threads: int) -> None:
        self._model, self._kernels = model, RecordedKernels(instruction_set, threads)
        self._recordings: dict[int, _Recording] = {}

    def __call__(self, tokens: Any, positions: Any, attend: Attend) -> Any:
        """`tokens` and `positions` are [tokens, 1]. Returns the logits [tokens, vocabulary]."""
        with torch.inference_mode():
            if len(tokens) not in self._recordings:
                self._recordings[len(tokens)] = _Recording(self._model, len(tokens), self._kernels)
            logits = self._recordings[len(tokens)].replay(tokens, positions, attend)
        return logits.clone()


class _Recording(FusedStep):
    def __init__(self, model: Any, tokens: int, kernels: RecordedKernels) -> None:
        super().__init__(model, tokens, kernels)
        self._calls: list[Callable[[], object]] = []
        # The calls hold addresses, so these tensors must last, even if the model is given other weights.
        self._stream, self._tensors = self._calls, [weight.data for weight in model.parameters()]
        # The calls do not refer to this object, since a cycle would keep the weights until a garbage collection.
        self._attend: list[Attend] = []
        self._hidden = self._new(model.config.hidden_size)
        self._rotations = self._new(len(self._frequencies), dtype=torch.complex64)
        self._addends = self._new(model.config.hidden_size, dtype=torch.float32)
        self._logits = self._own_logits(self._hidden, self._rotations, self._record_attention)

    def replay(self, tokens: Any, positions: Any, attend: Attend) -> Any:
        self._hidden.copy_(self._model.model.embed_tokens(tokens)[:, 0])
        angles = positions * self._frequencies
        torch.polar(torch.full_like(angles, self._scaling), angles, out=self._rotations)
        try:
            self._attend.append(attend)
            for call in self._calls:
                call()
        finally:
            self._attend.clear()
        return self._cut.all_sum(self._logits) if self._cut else self._logits

    def _new(self, *shape: int, dtype: Any = None) -> Any:
        self._tensors.append(super()._new(*shape, dtype=dtype))
        return self._tensors[-1]

    def _record_attention(self, layer: int, q: Any, k: Any, v: Any) -> Any:
        attended, attend = self._new(*q.shape[1:]), self._attend
        self._calls.append(lambda: attended.copy_(attend[0](layer, q, k, v)))
        return attended

    def _add(self, hidden: Any, shape: ProductShape, operands: Operands) -> None:
        """With cut weights, the first rank of the copy adds the residual to its part of the sum."""
        if not self._cut:
            super()._add(hidden, shape, operands)
            return
        cut, addends = self._cut, self._addends
        residual = 0 if cut.share.part else hidden.data_ptr()
        operands = operands._replace(y=addends.data_ptr(), y_dtype=FLOAT32, residual=residual)
        self._kernels.product(self._stream, shape, operands)
        self._calls.append(lambda: hidden.copy_(cut.all_sum(addends)))
