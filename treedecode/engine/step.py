"""One layer's attention for a batch, after it has been checked and its pages have been admitted."""

from collections.abc import Iterator

from ..api.driver import Work
from ..api.options import Options
from ..api.slicing import query_slices
from ..api.tensors import Tensor
from ..cache.shard import Shard

NO_ENTRY = (0, 0, 0)


class Slot:
    """One sequence's part of a step. `row` is the layer's place in the shard, and `length` excludes the new tokens.

    A CUDA graph cannot hold a length, so it reads the shard from a `TableEntry` of abi.h. `entry` then has the
    address of that, the row in it, and its owner.
    """

    __slots__ = ("entry", "length", "row", "shard", "work")

    def __init__(self, work: Work, shard: Shard, row: int, length: int, entry: tuple[int, int, int] = NO_ENTRY) -> None:
        self.work, self.shard, self.row, self.length, self.entry = work, shard, row, length, entry

    def with_queries(self, q: Tensor) -> "Slot":
        old = self.work
        work = Work(old.sequence, old.layer, q, old.k, old.v, old.at, old.later)
        return Slot(work, self.shard, self.row, self.length, self.entry)


class Step:
    """The arrays hold only this rank's heads. With `gathers_heads`, the result is to have those of all ranks.

    Ranks compare `signature` as they merge, and so notice when they have made different calls.
    """

    __slots__ = (
        "gathers_heads",
        "head_rows",
        "heads",
        "layout",
        "mesh",
        "options",
        "planned_hints",
        "q",
        "signature",
        "slots",
        "tokens",
    )

    tokens: int
    heads: int

    def __init__(self, slots: list[Slot], options: Options, signature: int = 0, gathers_heads: bool = False) -> None:
        self.slots, self.options, self.signature, self.gathers_heads = slots, options, signature, gathers_heads
        self.q, self.layout = slots[0].work.q, slots[0].shard.layout  # Results take the type of this first array.
        self.planned_hints: bool | None = None  # A planned step's graph says whether its entries' hints are to be read.
        self.mesh = slots[0].shard.placement.mesh
        self.tokens, self.heads, _ = self.q.shape
        group = self.heads // self.layout.kv_heads
        self.head_rows: tuple[int, ...] = (self.tokens * group,)  # These are each slot's query rows per KV head.
        if len(slots) > 1:
            tokens = [slot.work.q.shape[0] for slot in slots]
            self.tokens, self.head_rows = sum(tokens), tuple([count * group for count in tokens])

    @property
    def slot(self) -> Slot:
        (only,) = self.slots
        return only

    def by_slot(self) -> Iterator["Step"]:
        for index, slot in enumerate(self.slots):
            yield Step([slot], self.options.only(index), self.signature)

    def slices(self, most_rows: int) -> Iterator[tuple[slice, "Step"]]:
        """Cuts the queries of the only slot, whose new tokens have been stored. Each slice comes with its tokens."""
        slot = self.slot
        length = slot.length + slot.work.new_tokens
        for tokens, work, options in query_slices(slot.work, self.options, most_rows, float("inf")):
            yield tokens, Step([Slot(work, slot.shard, slot.row, length)], options, self.signature)


def keep_own_heads(slots: list[Slot], options: Options) -> Options:
    """Narrows arrays that have all heads. This comes after the checks, which must be alike on all ranks."""
    mesh = slots[0].shard.placement.mesh
    q_heads, kv_heads = (
        mesh.heads(slots[0].work.q.shape[1]),
        mesh.heads(slots[0].shard.layout.kv_heads * mesh.head_groups),
    )
    for slot in slots:
        slot.work = slot.work.for_heads(q_heads, kv_heads)
    return options.for_heads(q_heads)


def signature_of(options: Options, numbers: tuple[int, ...]) -> int:
    """Only numbers are hashed, because their hashes are the same in every process."""
    return hash((options.causal, options.scale or 0, options.window or 0, options.softcap or 0, numbers)) & 0xFFFFFFFF
