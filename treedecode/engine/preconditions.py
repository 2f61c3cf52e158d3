"""Checks a call against the current state of its sequence."""

from ..api.driver import Work, fits_one_step
from ..api.geometry import MAX_TOKENS, Geometry, LayerShape
from ..api.options import Options
from ..cache.admission import Claim
from ..cache.record import Record
from ..cache.shard import Shard
from ..errors import CacheFull, InvalidRequest


def claims_for(shard: Shard, tokens: int, at: int | None) -> list[Claim]:
    """Checks an append of `tokens` tokens, and returns the claims for memory that must be admitted first."""
    if at is not None and at != shard.length:
        raise InvalidRequest(f"at={at}, but the layer's length is {shard.length}: nothing was appended")
    stop = shard.length + tokens
    if stop > MAX_TOKENS:
        raise CacheFull(f"a layer holds at most {MAX_TOKENS} tokens, and this one would have {stop}")
    return [Claim(shard, shard.writable, stop)] if stop > shard.writable else []


def check_not_torn(record: Record, shard: Shard, at: int | None) -> None:
    """Guards a sequence that was checkpointed between two layers. A lagging layer takes no tokens once the first layer
    has grown again. With `retain`, the leading layers may not grow, as they would drop what a rollback needs."""
    behind = record.by_layer[-1].length
    left_behind = shard.length < record.torn_at < record.by_layer[0].length
    if at is None and (left_behind or (record.geometry.retain and behind < record.torn_at <= shard.length)):
        raise InvalidRequest(
            f"this sequence was checkpointed between two layers, and its last ones lack the tokens from {behind} "
            f"to {record.torn_at}: truncate({behind}) and go on from there, or pass at= if that is as intended"
        )


def check_keys(work: Work, options: Options, index: int, shard: Shard, length: int) -> None:
    """Checks that `length` keys suit the queries and the options of the work at `index` in a step."""
    queries = work.q.shape[0] + (work.later or 0)
    if options.causal and 0 < length < queries:
        raise InvalidRequest(
            f"{queries} causal queries need at least as many keys, and there are {length}: "
            "append their keys first, or pass causal=False"
        )
    if options.maskings:
        options.maskings[index].check_length(length)
        queries += options.maskings[index].earlier
    if shard.kept_from:
        check_kept("attend to", max(length - queries - (options.window or MAX_TOKENS) + 1, 0), shard)


def check_kept(action: str, position: int, shard: Shard) -> None:
    if position < shard.kept_from:
        raise InvalidRequest(
            f"cannot {action} token {position}: those before {shard.kept_from} have been dropped, as `retain` asked"
        )


def check_within(action: str, length: int, record: Record) -> None:
    for shard in record.shards_for(length) if length else ():
        check_kept(action, length, shard)
    longest = max(shard.length for shard in record.shards)
    if length > longest:
        raise InvalidRequest(f"cannot {action} {length} tokens: the longest layer's length is {longest}")


def check_capturable(works: list[Work], geometry: Geometry, shape: LayerShape, options: Options) -> None:
    if not fits_one_step(works, shape, options._replace(maskings=())):
        raise InvalidRequest("a call this large cannot be part of a CUDA graph: only one that fits one step can")
    if any(masking.blocks for masking in options.maskings):
        raise InvalidRequest("blocks cannot be part of a CUDA graph, since its shape depends on the length")
    if geometry.retain and (kept := geometry.retain[works[0].layer]) and (options.window or MAX_TOKENS) > kept + 1:
        raise InvalidRequest(f"in a CUDA graph, a layer that retains {kept} tokens needs a window within those")


def check_reserved(work: Work, shard: Shard) -> None:
    if work.at is not None:
        raise InvalidRequest("at= cannot be part of a CUDA graph, whose replays find another length each time")
    if work.new_tokens and shard.length + work.new_tokens > shard.reserved:
        raise InvalidRequest("a captured decode cannot allocate: call reserve(tokens) before the capture")
