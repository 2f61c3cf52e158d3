"""The flags that several commands take, and the rules that hold for all flags."""

from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand


class StrictCommand(TyperCommand):
    """Refuses a repeated flag unless it takes a list. The parser would silently keep only the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for flag in given:
            if given.count(flag) > 1 and not flag.multiple:
                ctx.fail(f"{' / '.join(flag.opts + flag.secondary_opts)} is given more than once: keep one")
        return super().parse_args(ctx, args)


Ranks = Annotated[int, Option(min=1, help="MPI ranks to start on this machine.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, or cuda:N for one given GPU. auto takes GPUs if CuPy sees any.")]
CacheSize = Annotated[
    str | None,
    Option(
        help="Per rank, as 512MiB or 60GB.",
        show_default="75% of free GPU memory or 50% of free host memory, divided among the ranks that share it",
    ),
]
Threads = Annotated[int | None, Option(help="Per CPU rank.", show_default="the rank's share of the cores")]
RanksPerNode = Annotated[int | None, Option(help="Group ranks as if on separate nodes of this size.")]
HeadGroups = Annotated[int, Option(help="Split the KV heads over so many groups of ranks, each sharding the sequence.")]
CpuRanks = Annotated[int, Option(help="So many of each node's ranks run on CPUs, and take what the GPUs cannot hold.")]
Combine = Annotated[str, Option(help="How a node's GPUs merge: peer (CUDA IPC), host, or auto for the faster.")]
Kernel = Annotated[str, Option(help="auto, portable (no tensor cores or vector extensions), avx2 or avx512.")]
StateDir = Annotated[str | None, Option(help="Where snapshots and the checkpoint go. Every rank must see it.")]
Endpoint = Annotated[
    str | None,
    Option(
        "--endpoint",
        "--endpoint-file",
        help="An endpoint file, or host:port with the token in $TREEDECODE_TOKEN.",
        show_default="$TREEDECODE_ENDPOINT, else treedecode-endpoint.json",
    ),
]
