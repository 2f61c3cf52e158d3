"""`treedecode plan`."""

import shlex
from typing import Annotated

from typer import Option

from .. import checks
from ..api.geometry import CACHE_DTYPES, MAX_TOKENS
from ..planning import prediction, profile, shape
from ..sizes import format_size
from .output import out


def plan(
    model: Annotated[str, Option(help=f"A name on the Hugging Face hub, a directory, or {', '.join(shape.BUILT_IN)}.")],
    tokens: Annotated[int, Option(min=1, max=MAX_TOKENS, help="The length of the context.")],
    cluster: Annotated[str, Option(help=f"A TOML profile, or one of {', '.join(profile.shipped_names())}.")],
    ranks: Annotated[int | None, Option(min=1, help="Plan for so many.", show_default="the fewest possible")] = None,
    cache_dtype: Annotated[str, Option(help=f"One of {', '.join(CACHE_DTYPES)}.")] = "bfloat16",
) -> None:
    """Work out the memory and ranks that a context needs, predict its speed, and print the sbatch line."""
    machine, dtype = profile.load(cluster), checks.choice("--cache-dtype", cache_dtype, CACHE_DTYPES)
    sizes = shape.load(model)
    chosen, needed = prediction.choose(sizes, machine, tokens, dtype, ranks)
    weights, cache, room = map(format_size, (chosen.weight_bytes, chosen.cache_bytes, chosen.room_bytes))
    sbatch = machine.sbatch
    for name, count in {"nodes": chosen.nodes, "ranks": chosen.ranks, "per_node": chosen.ranks // chosen.nodes}.items():
        sbatch = sbatch.replace(f"{{{name}}}", str(count))
    named = "MODEL" if model in shape.BUILT_IN else shlex.quote(model)
    mode = "in a CUDA graph" if chosen.in_graph else "eager"
    lines = [
        f"{tokens:,} tokens in {dtype} on {machine.description}",
        f"ranks needed: {needed}; planned: {chosen.ranks} on {chosen.nodes} node(s)",
        f"memory per rank: {weights} of 16-bit weights, and {cache} of cache out of {room}",
        f"predicted attention step: {1e6 * chosen.attention_seconds():,.0f} us for a layer that sees all tokens",
        f"predicted time per token: {1e3 * chosen.token_seconds():,.1f} ms, {mode}",
        f"predicted prefill: {chosen.prefill_seconds():,.1f} s",
        f"{sbatch} generate --model {named} --cache-dtype {dtype} --context FILE --prompt TEXT",
    ]
    if sizes.position_limit and tokens > sizes.position_limit:
        lines.insert(1, f"note: that is beyond the model's position limit of {sizes.position_limit:,}")
    out.print("\n".join(lines), soft_wrap=True)
