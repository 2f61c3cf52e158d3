"""Predicts memory and time from a model's shape and a machine's profile. docs/performance.md gives the error."""

import math
from dataclasses import dataclass, replace

from ..api.geometry import Geometry
from ..cache import footprint
from ..comm.shares import LAYOUTS
from ..engine.resources import MEMORY_SHARES, MOST_FOR_WEIGHTS
from ..errors import InvalidRequest
from ..kernels.abi import PAGE_TOKENS
from ..kernels.layout import Layout, divide_up
from ..sizes import format_size
from .exchange import Exchange
from .profile import Profile
from .shape import Shape, geometry_of

WEIGHT_BYTES = 2
SUMS_PER_LAYER = 2  # One follows attention's output projection, and one the MLP.


@dataclass(frozen=True)
class Plan:
    shape: Shape
    profile: Profile
    tokens: int
    cache_dtype: str
    ranks: int
    weights: str = "replicated"

    @property
    def nodes(self) -> int:
        return divide_up(self.ranks, self.profile.ranks_per_node)

    @property
    def on_shared_node(self) -> bool:
        return self.ranks <= self.profile.shared_ranks

    @property
    def can_be_requested(self) -> bool:
        if self.profile.whole_nodes:
            return self.on_shared_node or self.ranks % self.profile.ranks_per_node == 0
        return self.ranks % self.nodes == 0

    @property
    def launch_command(self) -> str:
        command = self.profile.shared_sbatch if self.on_shared_node else self.profile.sbatch
        for name, count in {"nodes": self.nodes, "ranks": self.ranks, "per_node": self.ranks // self.nodes}.items():
            command = command.replace(f"{{{name}}}", str(count))
        return command

    @property
    def _copy_sizes(self) -> tuple[int, ...]:
        """The counts of ranks that share a copy of the weights. Nodes may differ by one rank."""
        on_nodes = self.ranks // self.nodes, divide_up(self.ranks, self.nodes)
        return {"replicated": (1,), "node": on_nodes, "all": (self.ranks,)}[self.weights]

    @property
    def parts(self) -> int:
        """This and `head_groups` are what `shares_of` gives, which is too slow to call for every rank count."""
        return min(self._copy_sizes)

    @property
    def head_groups(self) -> int:
        return math.gcd(self.shape.cuts.kv_heads, *self._copy_sizes)

    @property
    def shards(self) -> int:
        return self.ranks // self.head_groups

    @property
    def geometry(self) -> Geometry:
        """The geometry of one rank's pages."""
        return geometry_of(self.shape, self.cache_dtype, self.head_groups)

    @property
    def _widest_read(self) -> tuple[int, int | None]:
        return max(self.shape.reads, key=lambda read: read[1] or self.tokens)

    @property
    def layout(self) -> Layout:
        return self.geometry.shapes[self._widest_read[0]].layout

    def _share_of(self, parameters: int) -> int:
        cuts = self.shape.cuts
        return cuts.whole + cuts.by_heads // self.head_groups + (parameters - cuts.whole - cuts.by_heads) // self.parts

    @property
    def weight_bytes(self) -> int:
        """The size of each rank's share of the weights."""
        return WEIGHT_BYTES * self._share_of(self.shape.parameters)

    @property
    def cache_bytes(self) -> int:
        """The most that each rank needs of the cache during the prefill."""
        own = footprint.bytes_per_rank(self.geometry, self.shards, self.tokens, footprint.CHUNK_TOKENS)
        return own + self._marks_bytes // self.ranks

    @property
    def _marks_bytes(self) -> int:
        """A recurrent state is also copied at the prompt's end and shortly before it."""
        sizes = geometry_of(self.shape, self.cache_dtype), self.shape.state_numbers
        at_the_end = 2 if self.shape.state_numbers else 0  # The last mark's window is the sequence's own.
        return (self.tokens // footprint.mark_interval(*sizes) + at_the_end) * footprint.mark_bytes(*sizes)

    @property
    def capacity_bytes(self) -> int:
        """The size that a rank's cache has by default, once the weights are loaded."""
        return int(MEMORY_SHARES[self.profile.device] * (self.profile.memory - self.weight_bytes))

    @property
    def weights_fit(self) -> bool:
        return self.weight_bytes <= MOST_FOR_WEIGHTS * self.profile.memory

    @property
    def fits(self) -> bool:
        return self.weights_fit and self.cache_bytes <= self.capacity_bytes

    def _pages(self, tokens: int) -> int:
        return divide_up(tokens, PAGE_TOKENS * self.shards)

    @property
    def _merge(self) -> Exchange:
        """With a copy on each node, all head groups cross the network at once. Otherwise each has nodes of its own."""
        groups = self.head_groups if self.weights == "all" else 1
        state_bytes = 4 * self.shape.q_heads // groups * self.layout.state_width
        nodes = min(divide_up(self.nodes, groups), self.shards)
        return Exchange(self.profile, self.shards, nodes, state_bytes)

    @property
    def _sum(self) -> Exchange:
        nodes = self.nodes if self.weights == "all" else 1
        return Exchange(self.profile, self.parts, nodes, 4 * self.shape.hidden_size)

    def attention_seconds(self, which: tuple[int, int | None] | None = None) -> float:
        """The time of one attention in a decode step. By default it is the one that sees the most tokens."""
        (layer, window), profile = which or self._widest_read, self.profile
        seen, layout = min(window or self.tokens, self.tokens), self.geometry.shapes[layer].layout
        read = self._pages(seen) * layout.page_tiles * layout.tile_bytes / (1e9 * profile.read_gb_per_s)
        return 1e-6 * profile.step_microseconds + read + self._merge.seconds()

    @property
    def in_graph(self) -> bool:
        return self.profile.device == "cuda"

    def token_seconds(self, eager: bool = False) -> float:
        """`eager` is for a model that cannot be captured in a CUDA graph."""
        profile, shape = self.profile, self.shape
        moved = WEIGHT_BYTES * self._share_of(shape.active_parameters) + 8 * shape.state_numbers  # It is rewritten.
        layers = len(shape.windows) + shape.layers_without_attention
        usual = profile.layer_microseconds if self.in_graph else profile.eager_layer_microseconds
        best = (shape.fused and profile.fused_layer_microseconds) or usual
        overhead = profile.eager_layer_microseconds if eager else best
        per_layer = 1e-6 * overhead + SUMS_PER_LAYER * self._sum.seconds()
        return (
            moved / (1e9 * profile.read_gb_per_s) + sum(map(self.attention_seconds, shape.reads)) + per_layer * layers
        )

    def prefill_seconds(self) -> float:
        """The copies of the weights divide the tokens, and all ranks divide attention. Overlap is not counted."""
        shape, profile, tokens = self.shape, self.profile, self.tokens
        spans = [min(window or tokens, tokens) for window in shape.windows]
        dims = [sum(self.geometry.shapes[layer].layout.stored_dims) for layer, _ in shape.reads]
        products = sum(span * (tokens - span / 2) * count for span, count in zip(spans, dims, strict=True))
        attention = 2 * products * shape.q_heads / self.ranks
        copies = {"replicated": self.ranks, "node": self.nodes, "all": 1}[self.weights]
        own_tokens = tokens / (copies if shape.divides_prefill else 1)
        merge = self._merge.bulk_seconds(4 * shape.q_heads // self.head_groups * self.layout.state_width)
        sums = SUMS_PER_LAYER * self._sum.bulk_seconds(WEIGHT_BYTES * shape.hidden_size)
        return (
            2 * self._share_of(shape.active_parameters) * own_tokens / (1e12 * profile.matmul_tflops)
            + attention / (1e12 * profile.attention_tflops)
            + merge * tokens * len(spans)
            + sums * own_tokens * (len(spans) + shape.layers_without_attention)
        )


def smallest(like: Plan, requestable: bool = False) -> Plan | None:
    """Returns the plan with the fewest ranks that hold the weights and the cache, in the layout of `like`."""
    if like.weights != "replicated" and like.shape.cuts.why_not:
        return None
    plans = (replace(like, ranks=count) for count in range(1, like.profile.nodes * like.profile.ranks_per_node + 1))
    return next((plan for plan in plans if plan.fits and (plan.can_be_requested or not requestable)), None)


def choose(
    shape: Shape, profile: Profile, tokens: int, cache_dtype: str, ranks: int | None, weights: str = "auto"
) -> tuple[Plan, int]:
    """Returns a plan, and the fewest ranks that would hold the weights and the cache.

    The plan is for `ranks` if that is given, and otherwise for the smallest job that fits and can be requested. Of the
    layouts that fit this job, "auto" takes the one with the fastest token.
    """
    if shape.cuts.why_not and weights in ("node", "all"):
        raise InvalidRequest(f"--weights {weights} needs a model that can be cut: {shape.cuts.why_not}")
    layouts = (weights,) if weights != "auto" else ("replicated",) if shape.cuts.why_not else LAYOUTS
    counts = range(1, profile.nodes * profile.ranks_per_node + 1)
    plans = [Plan(shape, profile, tokens, cache_dtype, count, layout) for count in counts for layout in layouts]
    if not (fitting := [plan for plan in plans if plan.fits]):
        raise InvalidRequest(_why_none_fits(min(plans[-len(layouts) :], key=lambda plan: plan.weight_bytes)))
    offered = [plan for plan in fitting if plan.can_be_requested]
    if not (candidates := [plan for plan in offered if ranks in (None, plan.ranks)]):
        listed = ", ".join(map(str, sorted({plan.ranks for plan in offered})[:8]))
        raise InvalidRequest(
            f"--ranks {ranks} cannot hold the weights and the cache, or cannot be requested here: try {listed}"
        )
    smallest_job = [plan for plan in candidates if plan.ranks == candidates[0].ranks]
    return min(smallest_job, key=Plan.token_seconds), fitting[0].ranks


def _why_none_fits(largest: Plan) -> str:
    if not largest.weights_fit:
        why_not = largest.shape.cuts.why_not
        return (
            f"the weights must fit, but with --weights {largest.weights} on {largest.ranks} rank(s) they take "
            f"{format_size(largest.weight_bytes)} of a rank's {format_size(largest.profile.memory)}"
            + (f", and the model cannot be cut: {why_not}" if why_not else "")
        )
    sizes = format_size(largest.cache_bytes), format_size(largest.capacity_bytes)
    smaller = "fewer tokens" if largest.cache_dtype in ("int8", "float8_e4m3") else "--cache-dtype int8"
    return (
        f"--tokens {largest.tokens} would take {sizes[0]} on each of the {largest.ranks} rank(s), which have room for "
        f"{sizes[1]}: try {smaller}, or a larger --cluster"
    )
