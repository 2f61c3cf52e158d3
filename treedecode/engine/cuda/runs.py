"""A GPU rank's attention for a batch whose sequences share pages, or have many queries; see kernels/cuda/runs.cuh."""

from ...cache.sharing import Prefix, may_share, sharing_hints
from ...kernels.cuda.attend import Runs
from ..step import Step
from .decode import hooks_for
from .prefill import Prefill


def find_sharing(step: Step) -> list[int] | None:
    """Returns the hints of cache/sharing.py, or None if the batch shares nothing that is worth reading together."""
    slots, maskings = step.slots, step.options.maskings
    if step.options.window or any(masking.blocks for masking in maskings):
        return None
    if step.planned_hints is not None:
        return [0] * len(slots) if step.planned_hints else None
    if not may_share([slot.shard for slot in slots], [slot.row for slot in slots]):
        return None
    prefixes = []
    for index, slot in enumerate(slots):
        work, masking = slot.work, maskings[index] if maskings else None
        hidden = work.q.shape[0] + (work.later or 0) + (masking.earlier if masking else 0)
        hidden = max(hidden, work.new_tokens, masking.mask.shape[2] if masking and masking.mask else 0)
        prefixes.append(Prefix.of(slot.shard, slot.row, slot.length + work.new_tokens - hidden))
    return sharing_hints(prefixes, step.layout)


def runs_for(prefill: Prefill, step: Step, hints: list[int] | None) -> Runs:
    kernel = prefill.kernel(step.layout, hooks_for(step.options), runs=True)
    return Runs(kernel, hints or [0] * len(step.slots), prefill.scratch().memory)
