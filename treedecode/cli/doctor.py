"""`treedecode doctor`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from ..combine.world import library_name, load_mpi
from ..diagnosis import exactness, machine, speed
from ..diagnosis.machine import Finding
from ..engine.engine import Engine
from ..errors import Unavailable
from . import flags
from .output import out, print_table
from .ranks import on_ranks

CACHE_BYTES = 64 << 20
SLOW_NETWORK = speed.Speed(50, 2)


def doctor(
    ranks: Annotated[
        int | None, typer.Option(min=1, help="Start so many ranks on this machine.", show_default="those of mpirun")
    ] = None,
    device: flags.Device = "auto",
    ranks_per_node: flags.RanksPerNode = None,
) -> None:
    """Check the ranks, GPUs, cores and links, and every kernel's results. Exits with 1 if it finds a problem."""
    with on_ranks(ranks), Engine(device=device, ranks_per_node=ranks_per_node, cache_size=CACHE_BYTES) as engine:
        visit = Visit(engine, {"device": device, "ranks_per_node": ranks_per_node})
        findings = [*visit.machine(), *visit.links(), *visit.results()]
        for is_problem, cause, cure in findings:
            visit.say(f"{'problem' if is_problem else 'warning'}: {cause}. Cure: {cure}")
        problems = sum(finding.is_problem for finding in findings)
        visit.say(f"{problems} problem(s), {len(findings) - problems} warning(s)")
    raise typer.Exit(1 if problems else 0)


class Visit:
    """Every rank runs each part, and comes to the same findings."""

    def __init__(self, engine: Engine, engine_flags: dict[str, Any]) -> None:
        self._engine, self._flags, self._topology = engine, engine_flags, engine._core.topology

    def say(self, line: str) -> None:
        if self._topology.rank == 0:
            out.print(line, soft_wrap=True)

    def _show(self, columns: list[str], rows: list[list[Any]]) -> None:
        if self._topology.rank == 0:
            print_table(columns, rows)
            out.print()

    def machine(self) -> Iterator[Finding]:
        stats, everyones = self._engine.stats(), self._topology.gather(machine.facts(self._engine.device))
        self.say(f"{len(everyones)} rank(s) on {stats['nodes']} node(s) under {library_name()}")
        self.say(f"combine: {stats['combine']} ({stats['combine_reason']})\n")
        rows = [
            [
                *map(rank.get, ("rank", "node", "host", "device", "description")),
                _ranges(facts["cores"]),
                _ranges(facts.get("peers", [])),
            ]
            for rank, facts in zip(stats["ranks"], everyones, strict=True)
        ]
        self._show(["rank", "node", "host", "device", "running on", "cores", "peer GPUs"], rows)
        yield from machine.findings(everyones, self._flags["device"] != "cpu")
        if len(everyones) > 1 and load_mpi().Query_thread() < load_mpi().THREAD_MULTIPLE:
            cure = "load an MPI that has MPI_THREAD_MULTIPLE"
            yield Finding(False, "this MPI allows no second thread, so a frozen rank is found late", cure)

    def links(self) -> Iterator[Finding]:
        topology, engine = self._topology, self._engine
        own = {"device": engine.device, "threads": getattr(engine._core.backend, "threads", None)}
        with Engine(load_mpi().COMM_SELF, cache_size=speed.CACHE_BYTES, **own) as alone:
            levels: dict[str, speed.Speed | None] = {"one rank's step, and its cache": speed.of_device(alone)}
        with Engine(topology.node, cache_size=CACHE_BYTES, **own) as node:
            levels["a step within a node, and its states"] = speed.of_combine(node) if topology.node.size > 1 else None
        levels["a message between nodes"] = speed.of_network(topology)
        levels["a step over all nodes, and its states"] = speed.of_combine(engine) if topology.nodes > 1 else None
        slowest = {}
        for level, mine in levels.items():
            if measured := [theirs for theirs in topology.gather(mine) if theirs]:
                slowest[level] = speed.Speed(max(time for time, _ in measured), min(rate for _, rate in measured))
        rows = [[level, f"{time:.0f}", f"{rate:.2f}"] for level, (time, rate) in slowest.items()]
        self._show(["slowest of the ranks", "microseconds", "GB/s"], rows)
        network = slowest.get("a message between nodes")
        if network and (network.microseconds > SLOW_NETWORK.microseconds or network.gb_per_s < SLOW_NETWORK.gb_per_s):
            cure = "if there is InfiniBand, use the site's MPI module and uninstall the mpich wheel"
            yield Finding(False, "the network is as slow as Ethernet", cure)

    def results(self) -> Iterator[Finding]:
        rows, findings, topology = [], [], self._topology
        for kernel, combine in exactness.paths(self._engine.device != "cpu", topology.size > topology.nodes):
            try:
                engine = Engine(kernel=kernel, combine=combine, cache_size=CACHE_BYTES, **self._flags)
            except Unavailable as error:
                findings.append(Finding(False, str(error), "keep all of a node's GPUs visible to its ranks"))
                continue
            with engine:
                errors = dict(exactness.errors(engine))
            rows.append([kernel, combine, *(f"{share:.3f}" for share in errors.values())])
            if wrong := [case for case, share in errors.items() if not all(topology.gather(bool(share < 1)))]:
                cause = f"kernel {kernel} with combine {combine} gives wrong results for {', '.join(wrong)}"
                findings.append(Finding(True, cause, "choose another --kernel or --combine, and report this"))
        self.say("error against float64, as a share of the bound, in a prefill, a step and a batch")
        self._show(["kernel", "combine", *errors], rows)
        yield from findings


def _ranges(numbers: list[int]) -> str:
    firsts, lasts = ([number for number in numbers if number + side not in numbers] for side in (-1, 1))
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)) or "-"
