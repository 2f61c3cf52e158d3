"""`treedecode plan` prints the ranks, memory and time that a model and a context need."""

import shlex
from dataclasses import replace
from typing import Annotated

from typer import Option

from .. import checks
from ..api.geometry import CACHE_DTYPES, MAX_TOKENS
from ..comm.shares import LAYOUTS
from ..planning import prediction, profile, shape, this_machine
from ..sizes import format_size, parse_tokens
from . import flags
from .output import out


def plan(
    model: Annotated[str, Option(help=f"A name on the Hugging Face hub, a directory, or {', '.join(shape.BUILT_IN)}.")],
    tokens: Annotated[str, Option(help="The length of the context, as 120000, 128k (131,072) or 1M.")],
    cluster: Annotated[
        str | None,
        Option(help=f"A TOML profile, or one of {', '.join(profile.shipped_names())}.", show_default="this machine"),
    ] = None,
    ranks: Annotated[int | None, Option(min=1, help="Plan for this many ranks.", show_default="the fewest")] = None,
    cache_dtype: Annotated[
        str | None, Option(help=f"One of {', '.join(CACHE_DTYPES)}.", show_default="bfloat16, or float16 on V100s")
    ] = None,
    weights: flags.Weights = None,
) -> None:
    """Work out the memory and ranks that a context needs, predict its speed, and print the command that runs it."""
    length = parse_tokens("--tokens", tokens, MAX_TOKENS)
    if cache_dtype is not None:
        checks.choice("--cache-dtype", cache_dtype, CACHE_DTYPES)
    layout = flags.layout_of(weights)
    sizes, machine = shape.load(model), this_machine.measure() if cluster is None else profile.load(cluster)
    cache_dtype = cache_dtype or ("bfloat16" if machine.dtype == "auto" else machine.dtype)
    chosen, needed = prediction.choose(sizes, machine, length, cache_dtype, ranks, layout)
    share, cache, capacity = map(format_size, (chosen.weight_bytes, chosen.cache_bytes, chosen.capacity_bytes))
    model_argument = "MODEL" if model in shape.BUILT_IN else shlex.quote(model)
    dtype_flag = "" if machine.dtype == "auto" else f" --dtype {machine.dtype}"
    nodes = "a shared node" if chosen.on_shared_node else f"{chosen.nodes} node(s)"
    eager = f"{1e3 * chosen.token_seconds(eager=True):,.1f} ms for a model that cannot be captured"
    mode = f"in a CUDA graph ({eager})" if chosen.in_graph else "without a CUDA graph"
    weights_flag = f" --weights {chosen.weights}" if chosen.ranks > 1 else ""
    lines = [
        f"{length:,} tokens in {cache_dtype} on {machine.description}",
        f"ranks needed: {needed}; planned: {chosen.ranks} on {nodes}",
        f"weights: {chosen.weights}, in {chosen.parts} part(s); cache: {chosen.head_groups} head group(s) of "
        f"{chosen.shards} shard(s)",
        f"memory per rank: {share} of 16-bit weights, and {cache} of cache out of {capacity}",
        f"predicted attention step: {1e6 * chosen.attention_seconds():,.0f} us for the layer that sees the most tokens",
        f"predicted time per token: {1e3 * chosen.token_seconds():,.1f} ms, {mode}",
        f"predicted prefill: {chosen.prefill_seconds():,.1f} s",
        "predictions for each layout of the weights:",
        *(f"  {name}: {_describe(replace(chosen, weights=name), ranks)}" for name in LAYOUTS),
        f"{chosen.launch_command} generate --model {model_argument}{weights_flag}{dtype_flag} "
        f"--cache-dtype {cache_dtype} --context FILE --prompt TEXT",
    ]
    if sizes.position_limit and length > sizes.position_limit:
        lines.insert(1, f"note: that is beyond the model's position limit of {sizes.position_limit:,}")
    out.print("\n".join(lines), soft_wrap=True)


def _describe(like: prediction.Plan, ranks: int | None) -> str:
    """Says what a layout needs, and how fast it is on `ranks` or else on the smallest job that can be requested."""
    if not (fewest := prediction.smallest(like)):
        why_not = like.weights != "replicated" and like.shape.cuts.why_not
        return f"the model cannot be cut: {why_not}" if why_not else "does not fit this machine"
    needs = f"needs {fewest.ranks} rank(s) on {fewest.nodes} node(s)"
    job = like if ranks else prediction.smallest(like, requestable=True)
    if not (job and job.fits):
        return needs
    token, prefill = 1e3 * job.token_seconds(), job.prefill_seconds()
    return f"{needs}; on {job.ranks}, {token:,.1f} ms per token and {prefill:,.1f} s of prefill"
