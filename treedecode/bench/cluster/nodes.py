"""Times a model's prefill and token on 1, 2, 4 and more nodes, beside `plan`'s predictions."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ... import Engine
from ...comm.topology import Topology, sleep_until_all_arrive
from ...errors import InvalidRequest
from ...planning.prediction import Plan
from ...planning.profile import Profile
from ..harness import OURS, Row
from ..reporting.tables import PREDICTED
from ..serving import shapes
from ..serving.model import ModelBenchmark
from ..serving.model_peers import release_memory


class NodesBenchmark(ModelBenchmark):
    def on_nodes(self, topology: Topology, machine: Profile, weights: str) -> Iterator[Row]:
        """Doubles the nodes up to all of them. The others sleep meanwhile. A row's size is its number of nodes."""
        whole = Plan(self._sizes, machine, self.lengths[-1], self.cache_dtype, topology.size, weights)
        if not whole.fits:
            raise InvalidRequest(
                f"{self.shape} with {whole.tokens:,} tokens does not fit this job with --weights {weights}: "
                "ask for more nodes or fewer --tokens"
            )
        for nodes in sorted({min(1 << power, topology.nodes) for power in range(topology.nodes.bit_length() + 1)}):
            plans = [replace(whole, ranks=nodes * machine.ranks_per_node, tokens=length) for length in self.lengths]
            fitting = [plan for plan in plans if plan.fits]
            for plan in plans[len(fitting) :]:
                yield Row(f"token-{plan.tokens}", OURS, math.nan, note="it does not fit", size=nodes)
            takes_part = bool(fitting) and topology.node_of[topology.rank] < nodes
            comm = topology.comm.Split(takes_part)
            if takes_part:
                part = replace(self, lengths=[plan.tokens for plan in fitting])
                with Engine(comm, device=self.device, cache_size=part._cache_size(comm.size)) as engine:
                    yield from (row._replace(size=nodes) for row in part._beside(engine, fitting))
            comm.Free()
            release_memory()
            sleep_until_all_arrive(topology.comm)

    def _beside(self, engine: Engine, plans: list[Plan]) -> Iterator[Row]:
        predicted = {f"token-{plan.tokens}": plan.token_seconds() for plan in plans}
        predicted |= {f"prefill-{plan.tokens}": plan.prefill_seconds() for plan in plans}
        ranks, weights = plans[0].ranks, plans[0].weights
        model = (
            shapes.cut_over(engine, self.shape, weights) if ranks > 1 else shapes.whole_model(self.shape, engine.device)
        )
        for row in self._ours(model, engine, OURS, prefill=True):
            yield row
            yield Row(row.case, PREDICTED, 1e6 * predicted[row.case])
