"""Turns requests into calls of the engine. Every rank runs the same requests, and gets the same errors."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ...api.driver import Work, check_batch, check_options, fits_one_step, step_rows
from ...api.geometry import LayerShape
from ...api.tensors import KERNEL_CODES, HostTensor
from ...errors import InvalidRequest
from ...kernels.abi import STEP_WEIGHTS
from ..protocol.options import decode_options
from .session import Request, Step

if TYPE_CHECKING:
    from ...engine.core import Core


def execute(core: "Core", request: Request) -> Any:
    """An operation that has no handler here calls the engine's method of the same name."""
    if handler := HANDLERS.get(request.name):
        return handler(core, request)
    if "layer" in request.arguments:
        _check_layer(core, request)
    return getattr(core, request.name)(*request.arguments.values())


def _layer_shape(core: "Core", sequences: list[int], layers: list[int]) -> LayerShape:
    """Returns the heads, dims and size limits of these layers, which must all be alike."""
    geometries = [core.catalog.handle(sequence).geometry for sequence in sequences]
    return check_batch(sequences, geometries, layers)


def _check_layer(core: "Core", request: Request) -> None:
    arguments = request.arguments
    shape = _layer_shape(core, request.sequences, [arguments["layer"]] * len(request.sequences))
    if "k" in arguments:
        _check_floats(request.arrays)
        shape.check_tokens(arguments["k"].shape, arguments["v"].shape)
    tokens = arguments["k"].shape[0] if "k" in arguments else arguments.get("stop", 0) - arguments.get("start", 0)
    if tokens > (limit := shape.chunk_tokens):
        raise InvalidRequest(f"one frame carries at most {limit} tokens of this sequence, not {tokens}")


def _check_floats(arrays: list[np.ndarray]) -> None:
    if any(array.dtype not in KERNEL_CODES for array in arrays):
        raise InvalidRequest("q, k and v must hold floating-point numbers")


def parse_step(core: "Core", request: Request) -> Step:
    """Checks the arrays of an `attend`, `decode` or `weights` against its sequences and options."""
    sequences, appends = request.sequences, request.name == "decode"
    arrays = request.arrays[:-1] if request.name == "weights" else request.arrays
    _check_floats(arrays[: len(sequences) * (3 if appends else 1)])
    shape = _layer_shape(core, sequences, [entry.layer for entry in request.arguments["works"]])
    tensors, works = iter([HostTensor(array, array) for array in arrays]), []
    for sequence, (layer, at, later) in zip(sequences, request.arguments["works"], strict=True):
        if (later if appends else at) is not None:
            raise InvalidRequest("each entry of works must be [layer, at, nil] to decode, else [layer, nil, later]")
        q, k, v = next(tensors), next(tensors) if appends else None, next(tensors) if appends else None
        works.append(Work(sequence, layer, q, k, v, at, later))
        works[-1].check(shape)
    if len({work.q.like.dtype for work in works}) > 1:
        raise InvalidRequest("the queries of one step must have one dtype")
    options = decode_options(request.arguments["options"], tensors, len(works))
    if next(tensors, None):
        raise InvalidRequest("the request has more arrays than its works and options name")
    check_options(works, options)
    if not fits_one_step(works, shape, options):
        raise InvalidRequest("the step is empty, has unequal head counts, or is too large: send it in slices")
    queries, heads = sum(work.q.shape[0] for work in works), works[0].q.shape[1]
    # A step whose options include arrays gets a unique key, so that it is never batched with another.
    batch_key = appends, shape.layout, options, arrays[0].dtype, heads, options.has_arrays and id(request)
    reply_bytes = 4 * queries * heads * (shape.value_dim + 1)
    return Step(works, options, queries, step_rows(works), shape.step_rows, reply_bytes, batch_key)


def _step(core: "Core", request: Request) -> Any:
    step = request.step = request.step or parse_step(core, request)
    return core.step(step.works, step.options)


def _weights(core: "Core", request: Request) -> Any:
    step, lse = parse_step(core, request), request.arrays[-1]
    start, stop, top = (request.arguments[name] for name in ("start", "stop", "top"))
    if lse.shape != step.works[0].q.shape[:2] or lse.dtype != np.float32:
        raise InvalidRequest("the last array must be the float32 lse of these queries")
    if lse.size * (stop - start) > STEP_WEIGHTS:
        raise InvalidRequest(f"one frame carries at most {STEP_WEIGHTS} weights")
    return core.weights(step.works[0], step.options, HostTensor(lse, lse), start, stop, top)


HANDLERS: dict[str, Callable[["Core", Request], Any]] = {
    "attend": _step,
    "decode": _step,
    "weights": _weights,
    "describe": lambda core, _: core.catalog.describe(),
    # These four only begin a transfer, which `advance` then continues.
    "save": lambda core, request: core.begin_transfer(core.saving(*request.arguments.values())),
    "load": lambda core, request: core.begin_transfer(core.storage.load(*request.arguments.values())),
    "open_document": lambda core, request: core.begin_transfer(core.storage.open_document(request.arguments["name"])),
    "checkpoint": lambda core, _: core.begin_transfer(core.checkpointing()),
    "advance": lambda core, _: core.advance_transfer(0),
}
