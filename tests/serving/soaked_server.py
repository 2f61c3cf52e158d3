"""The server of the soak. On one node, its ranks queue their steps as GPUs do. One prompt evicts every prefix."""

import array
import sys

FORGET = [255]

if __name__ == "__main__":
    from treedecode.serve import app
    from treedecode.transformers.batching.runner import Runner
    from treedecode.transformers.batching.scheduler import Scheduler

    def take(scheduler, orders, stock=Scheduler.take):
        if any(getattr(order, "prompt", None) == array.array("i", FORGET).tobytes() for order in orders):
            while scheduler._memory.index.evict(1 << 30):
                pass
        stock(scheduler, orders)

    Scheduler.take, Runner.runs_ahead = take, "--ranks-per-node=3" in sys.argv
    app()
