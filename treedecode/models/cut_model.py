"""Turns a model on the meta device into one rank's share of it, and gives that its weights."""

import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel

from ..comm.shares import Share
from ..errors import InvalidRequest
from .checkpoint import Checkpoint
from .cuts import CannotCut, CutPlan, Slice
from .hooks import AllSum, install
from .probe import Heads, stand_in, trace_of

NEED_WHOLE_WEIGHTS = (
    "add_adapter",
    "init_weights",
    "load_adapter",
    "load_state_dict",
    "push_to_hub",
    "resize_position_embeddings",
    "resize_token_embeddings",
    "save_pretrained",
    "set_input_embeddings",
    "set_output_embeddings",
)


@dataclass(frozen=True)
class Cut:
    plan: CutPlan
    share: Share
    slices: dict[str, Slice]
    all_sum: AllSum


def cut_model(model: Any, plan: CutPlan, share: Share, all_sum: AllSum) -> None:
    """`all_sum` returns the sum of a tensor over the ranks of this copy, with the same bits on each."""
    slices, weights = plan.slices(share), model.state_dict(keep_vars=True)
    # These are the weights that `from_pretrained` keeps in float32.
    dtypes = {pattern.replace("*", ".*"): dtype for pattern, dtype in model._get_dtype_plan(model.dtype).items()}
    for name, part in slices.items():
        dtype = next((dtype for pattern, dtype in dtypes.items() if re.search(pattern, name)), weights[name].dtype)
        tensor = torch.empty(part.shape, dtype=dtype, device="meta")
        module, attribute = _owner(model, name)
        if part.kept:
            _assign(model, name, _get(model, plan.tied[name]) if name in plan.tied else tensor)
        elif attribute == "bias":
            module.bias = None
        else:  # Experts always add their bias, so here it is zero.
            delattr(module, attribute)
            module.register_buffer(attribute, tensor, persistent=False)
    for name, role in plan.roles.items():
        install(model.get_submodule(name), role, slices.get(f"{name}.weight"), share, all_sum)
    for name, module in model.named_modules():
        if name in plan.trace.heads and hasattr(module, "split_size"):  # GPT-2 splits its fused projection by this.
            module.split_size //= share.head_groups
        if isinstance(module, PreTrainedModel):
            vars(module).update({method: partial(_refuse, method) for method in NEED_WHOLE_WEIGHTS})
            vars(module)["__reduce_ex__"] = partial(_refuse, "pickling or copying")
    model.cut = Cut(plan, share, slices, all_sum)
    model.eval()


def check_runs(config: Any, plan: CutPlan, share: Share) -> None:
    """Raises `CannotCut` if the model's code cannot work on a share. All ranks come to the same verdict."""
    parts, groups, whole = share.parts, share.head_groups, plan.trace
    heads = {name: Heads(*(count // groups for count in counts)) for name, counts in whole.heads.items()}
    last = Share(0, parts - 1, parts, groups - 1, groups, parts // groups - 1)
    empty = Share(0, parts, parts, 0, groups, parts // groups)
    for tried in (last, empty):
        try:
            model = stand_in(plan.architecture, config)
            cut_model(model, plan, tried, lambda tensor: tensor)
            trace = trace_of(model)
        except Exception as error:  # A model's code may raise anything.
            raise CannotCut(f"its code fails on a share of the weights ({error!r})") from error
        if trace.heads != heads or trace.logits != whole.logits or not plan.roles.keys() <= trace.called:
            raise CannotCut("its code relies on the shapes of the whole weights")
        if tried is last and trace.reductions != whole.reductions:
            raise CannotCut("its code mixes values that would lie on different ranks, as a norm over all heads does")


def read_weights(
    model: Any, checkpoint: Checkpoint, device: Any, progress: Callable[[int, int], None] = lambda done, total: None
) -> None:
    """Reads this rank's slices. `progress` gets the bytes that are done, and their total."""
    _initialise_buffers(model, device)
    weights = _distinct_weights(model)
    done, total = 0, sum(weight.nbytes for weight, _ in weights)

    def read(name: str, like: Any) -> Any:
        tensor = torch.empty_like(like, device=device)
        for view, start in model.cut.slices[name].pieces(tensor):
            checkpoint.read(name, view, start)
        return tensor

    for weight, names in weights:
        first, *others = sorted(names, key=lambda name: name not in checkpoint)
        _assign(model, first, read(first, weight))
        for name in others:
            # Like `from_pretrained`, this unties weights that are stored with different values.
            tied = _get(model, first)
            own = read(name, weight) if name in checkpoint else tied
            _assign(model, name, tied if own is tied or torch.equal(own, tied) else own)
        done += weight.nbytes
        progress(done, total)


def fill_randomly(model: Any, device: Any, seed: int = 0) -> None:
    """Stands in for `read_weights` in benchmarks. Ranks that keep the same slice get the same values."""
    _initialise_buffers(model, device)
    for weight, (first, *others) in _distinct_weights(model):
        if isinstance(weight, torch.nn.Parameter):
            generator = torch.Generator(device)
            generator.manual_seed(zlib.crc32(f"{seed} {first} {model.cut.slices[first].ranges}".encode()))
            mean = float(weight.ndim == 1 and first.endswith("weight"))  # A norm's weights lie near one.
            _assign(model, first, torch.empty_like(weight, device=device).normal_(mean, 0.02, generator=generator))
            for name in others:
                _assign(model, name, _get(model, first))


def owned_pieces(model: Any) -> Iterator[tuple[str, Any, tuple[int, ...], tuple[int, ...]]]:
    """Yields a name, a view, its offsets and the whole shape. A copy's ranks cover the whole `state_dict()` once."""
    for name, part in model.cut.slices.items():
        if part.counted:
            for view, offsets in part.pieces(_get(model, name).detach()):
                yield name, view, offsets, part.whole_shape


def _initialise_buffers(model: Any, device: Any) -> None:
    """Computes them on the host, as `from_pretrained` does, which marks the parameters so that they are skipped."""
    names = [name for name, _ in model.named_buffers(remove_duplicate=False)]
    for name in names:
        _assign(model, name, torch.zeros_like(_get(model, name), device="cpu"))
    for module in model.modules():
        module._is_hf_initialized = False
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    model.initialize_weights()
    for name in names:
        _assign(model, name, _get(model, name).to(device))


def _distinct_weights(model: Any) -> list[tuple[Any, list[str]]]:
    """Returns each weight that this rank keeps, with all of its names."""
    names = defaultdict(list)
    for name, part in model.cut.slices.items():
        if part.kept:
            names[model.cut.plan.tied.get(name, name)].append(name)
    return [(_get(model, first), tied) for first, tied in names.items()]


def _owner(model: Any, name: str) -> tuple[Any, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def _get(model: Any, name: str) -> Any:
    return getattr(*_owner(model, name))


def _assign(model: Any, name: str, tensor: Any) -> None:
    module, attribute = _owner(model, name)
    if attribute not in module._parameters:
        module._buffers[attribute] = tensor
    elif isinstance(tensor, torch.nn.Parameter):
        setattr(module, attribute, tensor)
    else:  # The sum over ranks has no gradient.
        setattr(module, attribute, torch.nn.Parameter(tensor, requires_grad=False))


def _refuse(action: str, *_: Any, **__: Any) -> NoReturn:
    raise InvalidRequest(f"{action} needs the whole model, but this rank holds only a share of the weights")
