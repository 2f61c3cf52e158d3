"""Chooses how a model's weights lie on an engine's ranks, and makes room for them."""

from collections.abc import Callable

import torch

from ..comm.shares import Share, shares_of
from ..engine import resources
from ..engine.engine import Engine, rank_of
from ..errors import InvalidRequest
from ..models.cuts import CutPlan
from ..sizes import format_size

ROOMY = 0.7  # Weights that take more of a node leave too little for a long context, if other nodes could help.
MOST_RANKS = 1024


class Room:
    """What each rank has for weights. That includes the unused part of a cache whose size was left to the engine."""

    def __init__(self, engine: Engine) -> None:
        self._rank, self._lock, self._on_gpu = rank_of(engine), engine._lock, engine.device != "cpu"
        topology, self._spare = self._rank.topology, self._rank.spare_cache_bytes()
        if self._on_gpu:
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info(engine.device)[0] // self._rank.backend.sharers + self._spare
        else:
            free = resources.free_host_memory() // topology.host.size
        self.bytes: int = min(topology.gather(free))

    def choose(self, wanted: str, kv_heads: int, bytes_of: Callable[[Share], int]) -> tuple[str, list[Share]]:
        """Returns a layout and each rank's share, or refuses a model that does not fit."""

        def largest(layout: str, node_of: list[int]) -> int:
            shares = shares_of(layout, node_of, kv_heads)
            return max(bytes_of(share) for share in (shares[0], shares[shares[0].parts - 1]))

        nodes, layout, most = self._rank.topology.node_of, wanted, resources.MOST_FOR_WEIGHTS * self.bytes
        if wanted == "auto":
            layout = "node" if largest("node", nodes) <= ROOMY * self.bytes else "all"
        if (needed := largest(layout, nodes)) > most:
            counts = range(1, 1 + (1 if layout == "replicated" else MOST_RANKS))
            ranks = next((count for count in counts if largest("all", [0] * count) <= most), None)
            advice = f"it needs {ranks} rank(s) to share one copy" if ranks else "it needs ranks with more memory"
            raise InvalidRequest(
                f"with weights={layout}, the model takes {format_size(needed)} on a rank that has "
                f"{format_size(self.bytes)} for it: {advice}"
                + ("" if self._spare or not self._on_gpu else ", or a smaller cache_size")
            )
        return layout, shares_of(layout, nodes, kv_heads)

    def choose_cut(self, wanted: str, plan: CutPlan, dtype: torch.dtype) -> tuple[str, list[Share]]:
        return self.choose(wanted, plan.kv_heads, lambda share: plan.bytes_of(share, dtype))

    def take_share(self, plan: CutPlan, shares: list[Share], dtype: torch.dtype) -> None:
        is_whole = shares[0].parts == 1  # Every rank then has a copy, whatever its share says.
        self.take(plan.bytes_of(shares[0 if is_whole else self._rank.topology.rank], dtype))

    def take(self, size: int) -> None:
        """Leaves a default cache as large as it would be if the weights had been loaded before it."""
        share = resources.MEMORY_SHARES["cuda" if self._on_gpu else "cpu"]
        with self._lock:
            self._rank.shrink_cache(int(min(share * size, resources.MOST_FOR_WEIGHTS * self._spare)))
