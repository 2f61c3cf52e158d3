"""Decides how each weight of a model is cut, and which slice of it a rank keeps."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from transformers.pytorch_utils import Conv1D

from ..comm.shares import Share
from ..errors import InvalidRequest
from .families import GATHERED, ROWWISE, SECTIONS, STYLES, styles_of
from .probe import Trace, stand_in, trace_of

Division = Literal["whole", "once", "heads", "own_heads", "width"]
Role = Literal["colwise", "rowwise", "rowwise_of_heads", "rowwise_of_whole", "experts", "embedding", "gathered"]
# A rowwise module is given just its own inputs, or it picks them from its rank's heads, or from all.
ROLE_AFTER: dict[Division, Role] = {"width": "rowwise", "heads": "rowwise_of_heads", "whole": "rowwise_of_whole"}
LEAST_CUT_SHARE = 1 / 8  # A smaller part of a recurrent mixer is not worth an exchange.


class CannotCut(InvalidRequest):
    """The model can only be loaded whole. The message is the reason."""


@dataclass(frozen=True)
class Slice:
    """A rank keeps `ranges` along `axis`, one after the other. Without an axis it keeps all, or nothing."""

    whole_shape: tuple[int, ...]
    counted: bool  # Of the ranks of a copy that keep the same elements, exactly one counts them.
    axis: int | None = None
    ranges: tuple[range, ...] = ()
    kept: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        length = sum(map(len, self.ranges))
        return tuple(length if axis == self.axis else size for axis, size in enumerate(self.whole_shape))

    def pieces(self, tensor: Any) -> list[tuple[Any, tuple[int, ...]]]:
        """Returns a view of the kept `tensor` for each range, and the index of its start in the whole tensor."""
        if self.axis is None:
            return [(tensor, (0,) * tensor.ndim)]
        views = tensor.split([len(span) for span in self.ranges], self.axis)
        starts = [tuple(span.start * (axis == self.axis) for axis in range(tensor.ndim)) for span in self.ranges]
        return list(zip(views, starts, strict=True))


@dataclass(frozen=True)
class Rule:
    division: Division = "whole"
    axis: int = 0
    sections: int = 1  # Fused projections follow each other along the axis,
    interleaved: int = 1  # or this many alternate.

    def slice_of(self, shape: tuple[int, ...], share: Share) -> Slice:
        if self.division == "whole":
            return Slice(shape, counted=share.part == 0)
        if self.division == "once":  # The last part is the only one whose slices are never empty.
            return Slice(shape, counted=share.part == share.parts - 1, kept=share.part == share.parts - 1)
        size = shape[self.axis] // self.sections
        span = share.of_width(size, 8 * self.interleaved) if self.division == "width" else share.of_heads(size)
        if self.division == "own_heads":
            own = share.of_own_heads(len(span))
            span = span[own.start : own.stop]
        ranges = tuple(range(span.start + index * size, span.stop + index * size) for index in range(self.sections))
        return Slice(shape, self.division != "heads" or share.group_part == 0, self.axis, ranges)


@dataclass
class CutPlan:
    architecture: Any
    trace: Trace  # This is what the whole model does.
    shapes: dict[str, tuple[int, ...]]  # This has all of the whole model's `state_dict()`.
    tied: dict[str, str]  # This maps each later name of a tied weight to its first.
    kv_heads: int = 1
    rules: dict[str, Rule] = field(default_factory=dict)
    roles: dict[str, Role] = field(default_factory=dict)

    def slices(self, share: Share) -> dict[str, Slice]:
        if self.kv_heads % share.head_groups:
            raise CannotCut(f"its attention allows {self.kv_heads} head groups, not {share.head_groups}")
        return {name: self.rules.get(name, Rule()).slice_of(shape, share) for name, shape in self.shapes.items()}

    def bytes_of(self, share: Share, dtype: torch.dtype) -> int:
        kept = (part for name, part in self.slices(share).items() if part.kept and name not in self.tied)
        return sum(math.prod(part.shape) for part in kept) * dtype.itemsize


def plan_cuts(model: Any) -> CutPlan:
    """`model` is on the meta device, and stays as it is."""
    if any(getattr(config, "quantization_config", None) for config in (model.config, model.config.get_text_config())):
        raise CannotCut("its checkpoint is quantised")
    styles = styles_of(model)
    for name, style in styles.items():
        if style not in STYLES:
            raise CannotCut(f"its tensor-parallel plan has the unknown style {style!r} for {name}")
    if not set(styles.values()) & set(ROWWISE):
        raise CannotCut(f"there is no tensor-parallel plan for {model.config.model_type} models")
    try:
        trace = trace_of(stand_in(type(model), model.config))
    except Exception as error:  # A model's code may raise anything.
        raise CannotCut(f"its code cannot be tried without weights ({error!r})") from error
    if not trace.heads:
        raise CannotCut("it does not leave attention to the AttentionInterface")
    tensors, first = model.state_dict(keep_vars=True), dict[int, str]()
    tied = {name: first[id(tensor)] for name, tensor in tensors.items() if first.setdefault(id(tensor), name) != name}
    plan = CutPlan(type(model), trace, {name: tuple(tensor.shape) for name, tensor in tensors.items()}, tied)
    # What text does not pass through, such as a vision tower, cannot be tried, and so it stays whole.
    blocks = {name: _Block(name, module, styles) for name, module in model.named_modules() if name in trace.called}
    by_heads = all(blocks[name].can_cut_heads(heads.k) for name, heads in trace.heads.items())
    plan.kv_heads = math.gcd(*(heads.k for heads in trace.heads.values())) if by_heads else 1
    if any(hasattr(blocks[name].module, "kv_b_proj") for name in trace.heads):
        plan.kv_heads = 1  # All heads read one latent, which each head group would have to store.
    for name, block in blocks.items():
        if block.module is model.get_input_embeddings() and isinstance(block.module, torch.nn.Embedding):
            plan.roles[name], plan.rules[f"{name}.weight"] = "embedding", Rule("width")
        elif block.module is model.get_output_embeddings():
            _cut_linear(plan, name, block.module, "gathered", "width")
        elif hasattr(block.module, "is_concatenated"):  # Transformers marks experts with their layout.
            _cut_experts(plan, name, block.module)
        elif hasattr(block.module, "expert_dim") and torch.is_tensor(getattr(block.module, "gate_up_proj", None)):
            plan.roles[name] = "experts"  # Those of Llama 4 are not marked.
            plan.rules |= {f"{name}.gate_up_proj": Rule("width", 2, 2), f"{name}.down_proj": Rule("width", 1)}
        elif name not in trace.heads and any(isinstance(part, torch.nn.Conv1d) for part in block.module.children()):
            _cut_mixer(plan, name, block.module)
        elif block.rowwise and name in trace.heads:
            block.cut(plan, "heads" if by_heads else "whole", "own_heads")
        elif block.rowwise:
            block.cut(plan, "width" if block.is_paired() else "whole", "width")
    for name, other in tied.items():
        if plan.rules.get(name) != plan.rules.get(other):
            raise CannotCut(f"{name} is tied to {other}, but is not cut like it")
    return plan


class _Block:
    """A module whose colwise parts feed a rowwise one, as in attention and in an MLP."""

    def __init__(self, name: str, module: Any, styles: dict[str, str]) -> None:
        self.name, self.module = name, module
        parts = (*module.named_children(), *module.named_parameters(recurse=False))
        styled = [(f"{name}.{key}", part, styles.get(f"{name}.{key}", "")) for key, part in parts]
        self.colwise = [(key, part, SECTIONS[style]) for key, part, style in styled if style in SECTIONS]
        self.rowwise = [(key, part) for key, part, style in styled if style in ROWWISE and not torch.is_tensor(part)]
        self.gathers = any(style in GATHERED for _, _, style in styled)

    def is_paired(self) -> bool:
        return bool(self.colwise and self.rowwise) and not self.gathers

    def can_cut_heads(self, kv_heads: int) -> bool:
        widths = {_outputs_of(key, part) // sections for key, part, sections in self.colwise}
        norms = {weight.numel() for key, weight in self.module.named_parameters() if "norm" in key}
        # A norm that is as wide as a projection spans its heads.
        return self.is_paired() and not widths & norms and not any(width % kv_heads for width in widths)

    def cut(self, plan: CutPlan, outputs: Division, inputs: Division) -> None:
        (name, linear), *others = self.rowwise
        if others:
            raise CannotCut(f"{self.name} has more than one rowwise module")
        _cut_linear(plan, name, linear, ROLE_AFTER[outputs], inputs)
        width = linear.weight.numel() // _outputs_of(name, linear)
        for key, part, sections in self.colwise if outputs != "whole" else ():
            if outputs == "width" and _outputs_of(key, part) != sections * width:
                raise CannotCut(f"{key} is not as wide as {name}")
            if torch.is_tensor(part):
                plan.rules[key] = Rule(outputs, 0, sections)
            else:
                _cut_linear(plan, key, part, "colwise", outputs, sections)


def _out_axis(name: str, module: Any) -> int:
    if type(module) not in (torch.nn.Linear, Conv1D):  # A subclass may do something that is not linear.
        raise CannotCut(f"{name} is a {type(module).__name__}, not a plain linear layer")
    return int(type(module) is Conv1D)


def _outputs_of(name: str, part: Any) -> int:
    return len(part) if torch.is_tensor(part) else part.weight.shape[_out_axis(name, part)]


def _cut_linear(plan: CutPlan, name: str, module: Any, role: Role, division: Division, sections: int = 1) -> None:
    axis, cuts_outputs = _out_axis(name, module), role in ("colwise", "gathered")
    plan.roles[name] = role
    plan.rules[f"{name}.weight"] = Rule(division, axis if cuts_outputs else 1 - axis, sections)
    plan.rules[f"{name}.bias"] = Rule(division, 0, sections) if cuts_outputs else Rule("once")


def _cut_mixer(plan: CutPlan, name: str, mixer: Any) -> None:
    """Only its large projections are cut. Every rank runs the whole recurrence, so its state suits any layout."""
    least = sum(weight.numel() for weight in mixer.parameters()) * LEAST_CUT_SHARE
    for key, part in mixer.named_children():
        if type(part) is torch.nn.Linear and part.weight.numel() >= least and f"{name}.{key}" in plan.trace.called:
            role: Role = "rowwise_of_whole" if key in ("out_proj", "o_proj") else "gathered"
            _cut_linear(plan, f"{name}.{key}", part, role, "width")


def _cut_experts(plan: CutPlan, name: str, experts: Any) -> None:
    """Every rank has every token, so cutting each expert's inner width keeps the ranks equally busy."""
    up, fused = ("gate_up_proj", 2) if experts.has_gate else ("up_proj", 1)
    layout = (fused, 1) if experts.is_concatenated else (1, fused)
    rules = {
        up: Rule("width", 2 if experts.is_transposed else 1, *layout),
        f"{up}_bias": Rule("width", 1, *layout),
        "down_proj": Rule("width", 1 if experts.is_transposed else 2),
        "down_proj_bias": Rule("once"),
    }
    if getattr(experts, "has_post_expert_norm", False) or not experts.state_dict().keys() <= rules.keys():
        raise CannotCut(f"the experts of {name} are more than plain MLPs")
    plan.roles[name] = "experts"
    plan.rules |= {f"{name}.{key}": rule for key, rule in rules.items()}
