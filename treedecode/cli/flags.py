"""The flags that several commands take, and the rules that hold for all flags."""

from dataclasses import MISSING, Field
from inspect import Parameter
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand

from ..settings import DEFAULT_ENDPOINT_HELP, ServiceSettings


class StrictCommand(TyperCommand):
    """Refuses a repeated flag unless it takes a list. The parser would silently keep only the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for flag in given:
            if given.count(flag) > 1 and not flag.multiple:
                ctx.fail(f"{' / '.join(flag.opts + flag.secondary_opts)} is given more than once: keep one")
        return super().parse_args(ctx, args)


def option(name: str) -> Any:
    """The command-line option for a setting, with the help that settings.py gives it."""
    declared = ServiceSettings.__dataclass_fields__[name].metadata
    return Option(f"--{name.replace('_', '-')}", help=declared["help"], show_default=declared["shown_default"] or True)


def parameter(setting: Field[Any]) -> Parameter:
    """The setting as a parameter of a typer command."""
    kind = str | None if setting.metadata["text"] else setting.type
    default = None if setting.default is MISSING else setting.default
    return Parameter(
        setting.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option(setting.name)]
    )


Ranks = Annotated[int, Option(min=1, help="MPI ranks to start on this machine.")]
Device = Annotated[str, option("device")]
CacheSize = Annotated[str | None, option("cache_size")]
RanksPerNode = Annotated[int | None, option("ranks_per_node")]
Combine = Annotated[str, option("combine")]
Kernel = Annotated[str, option("kernel")]
StateDir = Annotated[str | None, option("state_dir")]
Endpoint = Annotated[
    str | None,
    Option(
        "--endpoint",
        "--endpoint-file",
        help="An endpoint file, or host:port with the token in $TREEDECODE_TOKEN.",
        show_default=DEFAULT_ENDPOINT_HELP,
    ),
]
