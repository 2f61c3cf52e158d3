"""Runs a model on the meta device, to see what its code does without any weights."""

import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface

NAME = "treedecode_probe"
REDUCTIONS = ("sum", "mean", "var", "std", "norm", "linalg_norm", "linalg_vector_norm", "amax", "amin", "logsumexp")
NORMS = ("layer_norm", "rms_norm", "group_norm", "normalize", "softmax", "log_softmax", "topk", "sort", "cumsum")
# Each of these returns a new tensor and changes no argument. On the meta device torch runs them in Python, slowly.
PURE = ("add", "sub", "mul", "div", "neg", "pow", "rsqrt", "exp", "sigmoid", "silu", "mean", "sum", "cat", "linear")


class Heads(NamedTuple):
    q: int
    k: int
    v: int
    sinks: int


@dataclass
class Trace:
    called: set[str] = field(default_factory=set)
    heads: dict[str, Heads] = field(default_factory=dict)  # The keys are the names of the attention modules.
    # Each operation that mixes elements has its name here, and how many it mixes. A cut must not change that number.
    reductions: list[tuple[str, int]] = field(default_factory=list)
    logits: tuple[int, ...] = ()


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._reductions = trace.reductions
        self._layouts: dict[str, tuple[Any, Any, torch.dtype]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__contains__:  # Some models search the tokens for padding, to warn about it.
            return False
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        result = self._remembered(function, args, kwargs) if name in PURE else function(*args, **kwargs)
        if name in REDUCTIONS and args:
            self._reductions.append((name, args[0].numel() // max(result.numel(), 1)))
        elif name in NORMS and args:
            self._reductions.append((name, args[0].shape[-1]))
        return result

    def _remembered(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The layers repeat the same calls, so only the first has to work out the layout of each result."""
        call = repr((function, _described([*args, *kwargs.items()])))
        if call in self._layouts:
            shape, strides, dtype = self._layouts[call]
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        result = function(*args, **kwargs)
        if type(result) is torch.Tensor and result.is_meta and "out" not in kwargs:
            self._layouts[call] = result.shape, result.stride(), result.dtype
        return result


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return [_described(each) for each in value] if isinstance(value, list | tuple) else value


def without_values() -> _Recorder:
    """Within this, a stand-in can run."""
    return _Recorder(Trace())


def _attention(module: Any, q: Any, k: Any, v: Any, *_: Any, s_aux: Any = None, **__: Any) -> tuple[Any, None]:
    module.probed_heads = Heads(q.shape[1], k.shape[1], v.shape[1], 0 if s_aux is None else s_aux.numel())
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]), None


def stand_in(architecture: Any, config: Any) -> Any:
    """Returns a model for `trace_of` alone, whose attention and experts do not depend on any values."""
    with torch.device("meta"):
        model = architecture._from_config(copy.deepcopy(config), attn_implementation="eager").eval()
    for module in model.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation, module.config._experts_implementation = NAME, "batched_mm"
        if getattr(module, "rope_type", None) == "longrope":  # Transformers 5.17 branches on the largest position.
            module.rope_type = "default"
    return model


def trace_of(model: Any) -> Trace:
    trace = Trace()
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: trace.called.add(name))
    with torch.no_grad(), _Recorder(trace):
        tokens = torch.zeros((1, 3), dtype=torch.int64, device="meta")
        output = model(input_ids=tokens, use_cache=False)
    trace.logits = tuple(output.logits.shape)
    trace.heads = {name: part.probed_heads for name, part in model.named_modules() if hasattr(part, "probed_heads")}
    return trace


AttentionInterface.register(NAME, _attention)
