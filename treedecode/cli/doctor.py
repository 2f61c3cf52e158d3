"""`treedecode doctor` checks a machine's hardware, speed and accuracy before a long job."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..comm.world import library_name, load_mpi
from ..diagnosis import exactness, machine, speed
from ..diagnosis.machine import Finding
from ..engine import resources
from ..engine.engine import Engine
from ..errors import Unavailable
from ..settings import Settings
from . import flags
from .output import out, print_table
from .ranks import on_ranks

if TYPE_CHECKING:
    from ..comm.topology import Topology

CACHE_BYTES = 64 << 20
SLOW_NETWORK = speed.Speed(50, 2)
NETWORK_ROW = "sending a message between nodes"


def doctor(
    ranks: Annotated[
        int | None, typer.Option(min=1, help="Start this many ranks on this machine.", show_default="set by mpirun")
    ] = None,
    device: flags.Device = "auto",
    ranks_per_node: flags.RanksPerNode = None,
) -> None:
    """Check the ranks, GPUs, cores and links, and every kernel's results. Exits with 1 if it finds a problem."""
    engine_flags: dict[str, Any] = {"device": device, "ranks_per_node": ranks_per_node, "cache_size": CACHE_BYTES}
    with on_ranks(ranks) as comm, Engine(**engine_flags) as engine:
        from ..comm.topology import Topology  # This imports mpi4py.MPI, so MPI must have started.

        with contextlib.closing(Topology(comm, ranks_per_node, Settings.rank_timeout)) as topology:
            checks = Checks(engine, engine_flags, topology)
            findings = [*checks.hardware(), *checks.speeds(), *checks.accuracy()]
        for is_problem, cause, fix in findings:
            checks.print(f"{'problem' if is_problem else 'warning'}: {cause}. To fix it, {fix}.")
        problems = sum(finding.is_problem for finding in findings)
        checks.print(f"{problems} problem(s), {len(findings) - problems} warning(s)")
    raise typer.Exit(1 if problems else 0)


class Checks:
    """Every rank runs each check and comes to the same findings. Only rank 0 prints."""

    def __init__(self, engine: Engine, engine_flags: dict[str, Any], topology: "Topology") -> None:
        self._engine, self._flags, self._topology = engine, engine_flags, topology
        self._ranks = [machine.Hardware(*found) for found in topology.gather(machine.detect(engine.device))]

    def print(self, line: str) -> None:
        if self._topology.rank == 0:
            out.print(line, soft_wrap=True)

    def _print_table(self, columns: list[str], rows: list[list[Any]]) -> None:
        if self._topology.rank == 0:
            print_table(columns, rows)
            out.print()

    def hardware(self) -> Iterator[Finding]:
        stats = self._engine.stats()
        self.print(f"{len(self._ranks)} rank(s) on {stats['nodes']} node(s) under {library_name()}")
        self.print(f"A node's ranks merge their results through {stats['combine']} memory: {stats['combine_reason']}\n")
        rows = [
            [
                *map(rank.get, ("rank", "node", "host", "device", "description")),
                _ranges(found.cores),
                _ranges([found.visible_gpus.index(peer) for peer in found.peer_gpus]),
            ]
            for rank, found in zip(stats["ranks"], self._ranks, strict=True)
        ]
        self._print_table(["rank", "node", "host", "device", "hardware", "CPU cores", "peer GPUs"], rows)
        yield from machine.findings(self._ranks, self._flags["device"] != "cpu", stats["combine"] == "host")
        if len(self._ranks) > 1 and load_mpi().Query_thread() < load_mpi().THREAD_MULTIPLE:
            fix = "load an MPI that has MPI_THREAD_MULTIPLE"
            yield Finding(False, "this MPI allows no second thread, so a frozen rank is found late", fix)

    def speeds(self) -> Iterator[Finding]:
        topology, engine, me = self._topology, self._engine, self._ranks[self._topology.rank]
        neighbours = [rank.cores for rank in self._ranks if rank.host == me.host]
        threads = None if me.gpu else resources.share_of_cores(me.cores, neighbours, resources.cpu_quota())
        own: dict[str, Any] = {"device": engine.device, "threads": threads}
        with Engine(load_mpi().COMM_SELF, cache_size=speed.CACHE_BYTES, **own) as single:
            speeds: dict[str, speed.Speed | None] = {"attending to one rank's cache": speed.measure_device(single)}
        with Engine(topology.node, cache_size=CACHE_BYTES, **own) as node:
            speeds["merging results within a node"] = speed.measure_combine(node) if topology.node.size > 1 else None
        speeds[NETWORK_ROW] = speed.measure_network(topology)
        speeds["merging results across all nodes"] = speed.measure_combine(engine) if topology.nodes > 1 else None
        slowest = {}
        for label, mine in speeds.items():
            if measured := [theirs for theirs in topology.gather(mine) if theirs]:
                slowest[label] = speed.Speed(max(time for time, _ in measured), min(rate for _, rate in measured))
        rows = [[label, f"{time:.0f}", f"{rate:.2f}"] for label, (time, rate) in slowest.items()]
        self._print_table(["operation (on the slowest rank)", "latency (us)", "bandwidth (GB/s)"], rows)
        network = slowest.get(NETWORK_ROW)
        if network and (network.microseconds > SLOW_NETWORK.microseconds or network.gb_per_s < SLOW_NETWORK.gb_per_s):
            fix = "use the site's MPI module and uninstall the mpich wheel, if the cluster has InfiniBand"
            yield Finding(False, "the network is as slow as Ethernet", fix)

    def accuracy(self) -> Iterator[Finding]:
        rows, topology = [], self._topology
        for kernel, combine in exactness.paths(self._engine.device != "cpu", topology.size > topology.nodes):
            try:
                engine = Engine(kernel=kernel, combine=combine, **self._flags)
            except Unavailable as error:
                self.print(f"Kernel {kernel} with combine {combine} is not checked, because {error}\n")
                continue
            with engine:
                errors = dict(exactness.errors(engine))
            rows.append([kernel, combine, *(f"{fraction:.3f}" for fraction in errors.values())])
            if wrong := [case for case, fraction in errors.items() if not all(topology.gather(bool(fraction < 1)))]:
                cause = f"kernel {kernel} with combine {combine} gives wrong results for {', '.join(wrong)}"
                yield Finding(True, cause, "choose another --kernel or --combine, and report this")
        self.print("The error against float64 for each kind of cache, as a fraction of its bound (below 1 passes):")
        self._print_table(["--kernel", "--combine", *errors], rows)


def _ranges(numbers: list[int]) -> str:
    """Writes [0, 1, 2, 5] as 0-2,5."""
    firsts, lasts = ([number for number in numbers if number + side not in numbers] for side in (-1, 1))
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)) or "-"
