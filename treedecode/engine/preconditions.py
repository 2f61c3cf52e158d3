"""The checks of a call that depend on what its sequence holds."""

from ..api.driver import Work
from ..api.geometry import MAX_TOKENS
from ..api.options import Options
from ..cache.admission import Claim
from ..cache.shard import Shard
from ..errors import CacheFull, InvalidRequest
from .catalog import Record


def claims_for(shard: Shard, tokens: int, at: int | None) -> list[Claim]:
    """What must be admitted before so many tokens can be added."""
    if at is not None and at != shard.length:
        raise InvalidRequest(f"at={at}, but the layer's length is {shard.length}: nothing was appended")
    stop = shard.length + tokens
    if stop > MAX_TOKENS:
        raise CacheFull(f"a layer holds at most {MAX_TOKENS} tokens, and this one would have {stop}")
    return [(shard, shard.writable, stop)] if stop > shard.writable else []


def check_keys(work: Work, options: Options, index: int, shard: Shard, length: int) -> None:
    """Whether `length` keys suit the queries and the options of a step's work of that index."""
    queries = work.q.shape[0] + (work.later or 0)
    if options.causal and 0 < length < queries:
        raise InvalidRequest(
            f"{queries} causal queries need at least as many keys, and there are {length}: "
            "append their keys first, or pass causal=False"
        )
    if options.sights:
        options.sights[index].check_length(length)
        queries += options.sights[index].earlier
    if shard.kept_from:
        check_kept("attend to", max(length - queries - (options.window or MAX_TOKENS) + 1, 0), shard)


def check_kept(action: str, position: int, shard: Shard) -> None:
    if position < shard.kept_from:
        raise InvalidRequest(
            f"cannot {action} token {position}: those before {shard.kept_from} have been dropped, as `retain` asked"
        )


def check_within(action: str, length: int, record: Record) -> None:
    for shard in record.shards:
        check_kept(action, length, shard)
    longest = max(shard.length for shard in record.shards)
    if length > longest:
        raise InvalidRequest(f"cannot {action} {length} tokens: the longest layer's length is {longest}")
