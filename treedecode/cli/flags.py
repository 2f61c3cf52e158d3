"""The flags that several commands take, and the rules that hold for all flags."""

from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from .. import checks
from ..comm.shares import LAYOUTS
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
    """Returns the command-line option for a setting, with the help that settings.py gives it."""
    declared = ServiceSettings.__dataclass_fields__[name].metadata
    return Option(f"--{name.replace('_', '-')}", help=declared["help"], show_default=declared["shown_default"] or True)


def _parameter(setting: Field[Any]) -> Parameter:
    """Returns the setting as a parameter of a typer command."""
    kind = str | None if setting.metadata["text"] else setting.type
    default = None if setting.default is MISSING else setting.default
    return Parameter(
        setting.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option(setting.name)]
    )


def taking_service_flags(command: Callable[..., None]) -> Callable[..., None]:
    """typer takes a command's flags from its signature, so `**given` is replaced there by one parameter per setting."""
    *own, _ = signature(command).parameters.values()
    vars(command)["__signature__"] = Signature([*own, *map(_parameter, fields(ServiceSettings))])
    return command


def layout_of(weights: str | None) -> str:
    return "auto" if weights is None else checks.choice("--weights", weights, ("auto", *LAYOUTS))


Ranks = Annotated[int, Option(min=1, help="MPI ranks to start on this machine.")]
Device = Annotated[str, option("device")]
CacheSize = Annotated[str | None, option("cache_size")]
RanksPerNode = Annotated[int | None, option("ranks_per_node")]
Combine = Annotated[str, option("combine")]
Kernel = Annotated[str, option("kernel")]
StateDir = Annotated[str | None, option("state_dir")]
Weights = Annotated[str | None, option("weights")]
Endpoint = Annotated[
    str | None,
    Option(
        "--endpoint",
        "--endpoint-file",
        help="An endpoint file, or host:port with the token in $TREEDECODE_TOKEN.",
        show_default=DEFAULT_ENDPOINT_HELP,
    ),
]
ModelEndpoint = Annotated[
    str | None,
    Option(
        "--endpoint",
        "--endpoint-file",
        help="An endpoint file, host:port with the token in $TREEDECODE_TOKEN, "
        "or a model server's URL with the key in $TREEDECODE_API_KEY.",
        show_default=DEFAULT_ENDPOINT_HELP,
    ),
]
ContextFiles = Annotated[
    list[Path] | None,
    Option("--context", help="The document: text files, which are joined in order, a folder of them, or - ."),
]
MoreFiles = Annotated[list[Path] | None, Argument(metavar="[FILE]...", help="More files after --context FILE.")]
Encoding = Annotated[str | None, Option(help="That of the context, such as utf-16 or cp1252.", show_default="UTF-8")]
Revision = Annotated[str | None, option("revision")]
RopeScaling = Annotated[str | None, option("rope_scaling")]
MaxModelLen = Annotated[
    int | None, Option(min=1, help="The most tokens of prompt and answer.", show_default="the model's limit")
]
ModelDtype = Annotated[str, Option(help="The weights' type: float32, float16, bfloat16 or auto (as saved).")]
CacheDtype = Annotated[
    str | None, Option(help="A float type, or the lossy int8 or float8_e4m3.", show_default="the weights' type")
]
ChunkTokens = Annotated[int, Option(min=1, help="Tokens per call of the model in the prefill.")]
ModelRanks = Annotated[int | None, Option(min=1, max=4096, help="Start this many ranks on this machine.")]
Temperature = Annotated[float | None, Option(help="Sample if this is above 0.", show_default="greedy")]
TopK = Annotated[int | None, Option(help="Sample among this many of the likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Sample among the tokens that hold this much probability.")]
Seed = Annotated[int | None, Option(help="The random seed for sampling.")]
