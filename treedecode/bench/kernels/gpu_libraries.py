"""Other libraries' decode kernels, each in the layouts and forms that it accepts. The fastest form counts."""

import importlib.util
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...kernels.abi import PAGE_TOKENS
from ..harness import Case, Row, checked_error
from ..harness.arrays import gpu_reference, to_torch
from ..harness.cuda_graphs import Call, time_in_torch_graph

log = logging.getLogger(__name__)
WORKSPACE_BYTES = 256 << 20
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
Forms = Iterator[tuple[str, Call]]


def time_libraries(name: str, case: Case, q: cupy.ndarray, k: cupy.ndarray, v: cupy.ndarray) -> list[Row]:
    if not torch.cuda.is_available() or case.dtype in ("int8", "float32"):
        return []
    queries, keys, values = map(to_torch, (q, k, v))
    if case.dtype == "float8_e4m3":
        keys, values = keys.to(torch.float8_e4m3fn), values.to(torch.float8_e4m3fn)
        k, v = cupy.from_dlpack(keys.float()), cupy.from_dlpack(values.float())
    expected = gpu_reference(case, q, k, v)[:, -1]

    best: dict[str, Row] = {}
    for method, call in _forms(case, queries, keys, values):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                last = call(0).reshape(*queries.shape[:-1], -1)[:, -1]
        except RuntimeError as error:
            log.warning("%s: a form of %s does not run here: %s", name, method, str(error).splitlines()[0])
            continue
        # FlashInfer's XQA rounds the queries and weights of an fp8 cache to fp8 too.
        slack = 10 if method == "FlashInfer XQA" and case.dtype == "float8_e4m3" else 1
        row_error = checked_error(method, last.float().cpu(), expected, case.dtype, slack)
        row = Row(name, method, time_in_torch_graph(call, case.copies), row_error)
        best[method] = min(row, best.get(method, row), key=lambda row: row.microseconds)
    torch.cuda.empty_cache()
    return list(best.values())


def _forms(case: Case, q: Any, k: Any, v: Any) -> Forms:
    if len(case.lengths) == 1 and case.dtype == case.input_dtype and not case.is_latent:
        yield from _pytorch_forms(case, q[0], k, v)
    if importlib.util.find_spec("flashinfer"):
        yield from (_flashinfer_latent if case.is_latent else _flashinfer_forms)(case, q.flatten(0, 1), k, v)


def _pytorch_forms(case: Case, q: Any, k: Any, v: Any) -> Forms:
    """With several query tokens these apply no mask, which spares them work and leaves the last query right."""
    plain = q.transpose(0, 1)[None]
    folded = plain.reshape(1, case.kv_heads, -1, case.dim)  # This passes a group's heads as further tokens.
    for layout in (torch.preserve_format, torch.contiguous_format):  # These are token-major and head-major.
        caches = [[x.transpose(0, 1)[None].clone(memory_format=layout) for x in (k, v)] for _ in range(case.copies)]
        for method, backend in BACKENDS.items():
            for queries in (plain, folded):
                yield method, _pytorch_call(backend, queries, caches, plain.shape)


def _pytorch_call(backend: Any, queries: Any, caches: list[Any], shape: Any) -> Call:
    grouped = queries.shape[1] != caches[0][0].shape[1]

    def call(copy: int) -> Any:
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(queries, *caches[copy], enable_gqa=grouped)
        # Putting the result back in order may take a kernel, which is left out of the time.
        return out if torch.cuda.is_current_stream_capturing() else out.reshape(shape).transpose(1, 2)

    return call


def _integers(values: Any) -> Any:
    return torch.tensor(np.array(values), dtype=torch.int32, device="cuda")


def _workspace() -> Any:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def _flashinfer_latent(case: Case, q: Any, k: Any, _: Any) -> Forms:
    import flashinfer

    pages, dims = len(k) // PAGE_TOKENS, [case.value_dim, case.dim - case.value_dim]
    caches = [k.view(pages, PAGE_TOKENS, -1).clone().split(dims, dim=2) for _ in range(case.copies)]
    backend = "fa3" if torch.cuda.get_device_capability() == (9, 0) else "fa2"
    latent = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(), backend=backend)
    paging = map(_integers, ([0, 1], [0, pages], range(pages), [len(k)]))
    latent.plan(*paging, case.q_heads, *dims, PAGE_TOKENS, False, case.dim**-0.5, q.dtype, k.dtype)
    yield "FlashInfer MLA", lambda copy: latent.run(*q.split(dims, dim=2), *caches[copy])


def _flashinfer_forms(case: Case, q: Any, k: Any, v: Any) -> Forms:
    import flashinfer

    count, starts = len(case.lengths), np.cumsum([0, *case.lengths]) // PAGE_TOKENS
    caches = [tuple(x.unflatten(0, (-1, PAGE_TOKENS)).clone() for x in (k, v)) for _ in range(case.copies)]
    paging = _integers(starts), _integers(range(starts[-1])), _integers([PAGE_TOKENS] * count)
    plan = *paging, case.q_heads, case.kv_heads, case.dim, PAGE_TOKENS
    dtypes = {"q_data_type": q.dtype, "kv_data_type": k.dtype}

    if case.q_tokens > 1:
        prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend="fa2")
        prefill.plan(_integers(np.arange(count + 1) * case.q_tokens), *plan, causal=True, **dtypes)
        yield "FlashInfer tensor cores", lambda copy: prefill.run(q, caches[copy])
        return
    tensor = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(), use_tensor_cores=True, backend="fa2")
    tensor.plan(*plan, **dtypes)
    yield "FlashInfer tensor cores", lambda copy: tensor.run(q, caches[copy])
    if case.q_heads // case.kv_heads in (1, 2, 3, 4, 8):  # It is built for these group sizes only.
        plain = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace())
        plain.plan(*plan, **dtypes)
        yield "FlashInfer CUDA cores", lambda copy: plain.run(q, caches[copy])
    longest = max(case.lengths)
    table = _integers(np.minimum(starts[:-1, None] + np.arange(longest // PAGE_TOKENS), starts[-1] - 1))
    fixed = _workspace(), table, _integers(case.lengths), longest
    xqa = flashinfer.decode.xqa_batch_decode_with_kv_cache
    yield "FlashInfer XQA", lambda copy: xqa(q, caches[copy], *fixed, bmm1_scale=case.dim**-0.5)
