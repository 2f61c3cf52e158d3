"""Benchmarks time parts that the public interface does not offer one by one."""

from typing import Any

from ...api.driver import Work
from ...api.options import DEFAULTS
from ...api.sequence import Sequence
from ...api.tensors import as_tensor
from ...engine.engine import Engine, rank_of


def backend_of(engine: Engine) -> Any:
    return rank_of(engine).backend


def attend_batch(seqs: list[Sequence], q: Any) -> Any:
    """Does a store's `decode` without the append, which the other libraries' times do not include either."""
    works = [Work(seq._number, 0, queries) for seq, queries in zip(seqs, as_tensor("q", q).unstack(), strict=True)]
    return seqs[0]._driver.step(works, DEFAULTS)[0]
