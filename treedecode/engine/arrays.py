"""Converts a caller's arrays to ones that the kernels can read."""

import numpy as np

from ..api.driver import Work
from ..api.option_arrays import host_option
from ..api.rounding import host_queries, host_tokens
from ..api.tensors import HostTensor, Tensor


class Arrays:
    """`what` names an array in error messages, and `dtype` is the cache's."""

    def take(self, work: Work, dtype: str) -> Work:
        q, k, v = self.take_queries(work.q), work.k, work.v
        if k and v:
            k, v = self.take_tokens("k", k, dtype), self.take_tokens("v", v, dtype)
        return Work(work.sequence, work.layer, q, k, v, work.at, work.later)

    def take_queries(self, q: Tensor) -> Tensor:
        return HostTensor(host_queries(q), q.like)

    def take_tokens(self, what: str, tokens: Tensor, dtype: str) -> Tensor:
        array = host_tokens(what, tokens, dtype)
        return HostTensor(array if array.strides[2] == array.itemsize else np.ascontiguousarray(array), tokens.like)

    def take_option(self, what: str, array: Tensor) -> Tensor:
        return HostTensor(host_option(array), array.like)
