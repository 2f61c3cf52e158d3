"""Predicts memory and time from a model's shape and a machine's profile. docs/performance.md gives the error."""

import math
from dataclasses import dataclass

from ..api.geometry import Geometry
from ..engine.resources import MEMORY_SHARES
from ..errors import InvalidRequest
from ..kernels.abi import BLOCK_BYTES, PAGE_TOKENS
from ..kernels.layout import Layout, divide_up
from ..sizes import format_size
from .profile import Profile
from .shape import Shape

WEIGHT_BYTES = 2


@dataclass(frozen=True)
class Plan:
    shape: Shape
    profile: Profile
    tokens: int
    cache_dtype: str
    ranks: int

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
    def layout(self) -> Layout:
        return Geometry.parse(
            self.shape.kv_heads, self.shape.head_dim, self.cache_dtype, 1, self.shape.value_dim
        ).layout

    @property
    def weight_bytes(self) -> int:
        return WEIGHT_BYTES * self.shape.parameters

    @property
    def cache_bytes(self) -> int:
        """The size of each rank's share of the cache."""
        return len(self.shape.windows) * BLOCK_BYTES * self.layout.blocks_for(self._pages(self.tokens))

    @property
    def capacity_bytes(self) -> int:
        """The size that a rank's cache has by default, once the weights are loaded."""
        return int(MEMORY_SHARES[self.profile.device] * (self.profile.memory - self.weight_bytes))

    def _pages(self, tokens: int) -> int:
        return divide_up(tokens, PAGE_TOKENS * self.ranks)

    @property
    def _state_bytes(self) -> int:
        return 4 * self.shape.q_heads * self.layout.state_width

    def attention_seconds(self, window: int | None = None) -> float:
        """The time of one layer's attention in a decode step."""
        profile, seen = self.profile, min(window or self.tokens, self.tokens)
        read = self._pages(seen) * self.layout.page_tiles * self.layout.tile_bytes / (1e9 * profile.read_gb_per_s)
        rounds = math.floor(math.log2(self.nodes)) + 2 * (self.nodes.bit_count() > 1)
        hop = 1e-6 * profile.network_microseconds + self._state_bytes / (1e9 * profile.network_gb_per_s)
        node_rounds = (self.ranks > self.nodes) + (0 < profile.peer_group_size < self.ranks / self.nodes)
        within_node = node_rounds * profile.node_microseconds
        return 1e-6 * (profile.step_microseconds + within_node) + read + rounds * hop

    @property
    def in_graph(self) -> bool:
        return self.profile.device == "cuda" and self.nodes == 1

    def token_seconds(self) -> float:
        """Between nodes the host waits in every layer, so its time and the device's do not overlap much."""
        profile, windows = self.profile, self.shape.windows
        weights = WEIGHT_BYTES * self.shape.used_parameters / (1e9 * profile.read_gb_per_s)
        per_layer = profile.layer_microseconds if self.in_graph else profile.eager_layer_microseconds
        return weights + sum(map(self.attention_seconds, windows)) + 1e-6 * per_layer * len(windows)

    def prefill_seconds(self) -> float:
        """Every rank runs the whole model, and only attention is shared out."""
        shape, profile, tokens = self.shape, self.profile, self.tokens
        reaches = [min(window or tokens, tokens) for window in shape.windows]
        pairs = sum(reach * (tokens - reach / 2) for reach in reaches)
        attention = 2 * pairs * shape.q_heads * (shape.head_dim + shape.value_dim) / self.ranks
        sent = 2 * (1 - 1 / self.nodes) * self._state_bytes * tokens * len(reaches)
        return (
            2 * shape.used_parameters * tokens / (1e12 * profile.matmul_tflops)
            + attention / (1e12 * profile.attention_tflops)
            + sent / (1e9 * profile.network_gb_per_s)
        )


def choose(shape: Shape, profile: Profile, tokens: int, cache_dtype: str, ranks: int | None) -> tuple[Plan, int]:
    """Returns a plan, and the fewest ranks that would hold the cache.

    The plan is for `ranks` if that is given, and otherwise for the smallest job that fits and can be requested.
    """
    most = profile.nodes * profile.ranks_per_node
    plans = [Plan(shape, profile, tokens, cache_dtype, count) for count in range(1, most + 1)]
    if plans[0].capacity_bytes <= 0:
        sizes = format_size(plans[0].weight_bytes), format_size(profile.memory)
        raise InvalidRequest("the weights must fit one device, but take {} of its {}".format(*sizes))
    fitting = [plan for plan in plans if plan.cache_bytes <= plan.capacity_bytes]
    if not fitting:
        sizes = format_size(plans[-1].cache_bytes), format_size(plans[-1].capacity_bytes)
        smaller = "fewer tokens" if cache_dtype in ("int8", "float8_e4m3") else "--cache-dtype int8"
        raise InvalidRequest(
            f"--tokens {tokens} would take {sizes[0]} on each of the {most} rank(s), which have room for {sizes[1]}: "
            f"try {smaller}, or a larger --cluster"
        )
    offered = [plan for plan in fitting if plan.can_be_requested]
    chosen = next((plan for plan in offered if ranks in (None, plan.ranks)), None)
    if not chosen:
        counts = ", ".join(str(plan.ranks) for plan in offered[:8])
        raise InvalidRequest(f"--ranks {ranks} cannot hold the cache or cannot be requested here: try {counts}")
    return chosen, fitting[0].ranks
