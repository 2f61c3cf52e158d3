"""The keywords of `attend`, `decode` and `weights`."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..errors import InvalidRequest
from .geometry import MAX_TOKENS
from .masking import Masking, parse_masking
from .option_arrays import as_option
from .tensors import Tensor

KEYWORDS = ("scale", "causal", "window", "softcap", "alibi", "sinks", "mask", "depths", "blocks", "return_lse")
SCALARS = ("scale", "causal", "return_lse", "window", "softcap")


class Options(NamedTuple):
    scale: float | None = None
    causal: bool = True
    return_lse: bool = False
    window: int | None = None
    softcap: float | None = None
    alibi: Tensor | None = None
    sinks: Tensor | None = None
    maskings: tuple[Masking, ...] = ()  # It is empty, or has one entry per sequence.

    @property
    def masking(self) -> Masking:
        """Returns the masking of a call that has a single sequence."""
        return self.maskings[0] if self.maskings else Masking()

    def only(self, index: int) -> "Options":
        return self._replace(maskings=self.maskings[index : index + 1])

    def with_arrays(self, convert: Callable[[str, Tensor], Tensor]) -> "Options":
        """Returns a copy with each array replaced by `convert(name, array)`, called in the wire protocol's order."""

        def converted(holder: Any, *names: str) -> Any:
            return holder._replace(**{n: convert(n, array) for n in names if (array := getattr(holder, n))})

        by_head = converted(self, "alibi", "sinks")
        return by_head._replace(
            maskings=tuple(converted(masking, "mask", "depths", "blocks") for masking in self.maskings)
        )

    def for_heads(self, span: slice) -> "Options":
        def cut(name: str, array: Tensor) -> Tensor:
            if name in ("alibi", "sinks"):
                return array.tokens(span.start, span.stop)
            return array.heads(span) if name == "mask" and array.shape[1] > 1 else array

        return self.with_arrays(cut) if self.has_arrays else self

    @property
    def has_arrays(self) -> bool:
        return bool(self.alibi or self.sinks or self.maskings)

    def check(self, q_heads: int) -> None:
        for what, values in (("alibi", self.alibi), ("sinks", self.sinks)):
            if values and values.shape != (q_heads,):
                raise InvalidRequest(
                    f"{what} must have shape [{q_heads}], one per query head, not {list(values.shape)}"
                )


DEFAULTS = Options()


def parse_options(given: dict[str, Any], batch: int | None = None) -> Options:
    """Makes the checks that do not depend on the queries. `batch` is the number of sequences in a batched call."""
    if not given:
        return DEFAULTS
    checks.known_keywords("option", given, KEYWORDS)
    scale, window, softcap = given.get("scale"), given.get("window"), given.get("softcap")
    alibi, sinks, mask, depths, blocks = map(given.get, ("alibi", "sinks", "mask", "depths", "blocks"))
    if scale is not None and abs(scale := checks.number("scale", scale)) > 3e38:
        raise InvalidRequest(f"scale must fit float32, and {scale} does not")
    if softcap is not None and not 1e-30 <= (softcap := checks.number("softcap", softcap)) <= 1e30:
        raise InvalidRequest(f"softcap must be positive, from 1e-30 to 1e30, not {softcap}: None turns it off")
    maskings: tuple[Masking, ...] = ()
    if not (mask is None and depths is None and blocks is None):
        columns = ([mask], [depths], [blocks]) if batch is None else _per_sequence(mask, depths, blocks, batch)
        maskings = tuple(map(parse_masking, *columns))
    return Options(
        scale,
        checks.flag("causal", given.get("causal", True)),
        checks.flag("return_lse", given.get("return_lse", False)),
        None if window is None else checks.integer("window", window, 1, MAX_TOKENS),
        softcap,
        None if alibi is None else as_option("alibi", alibi, "float", finite=True),
        None if sinks is None else as_option("sinks", sinks, "float"),
        maskings,
    )


def _per_sequence(mask: Any, depths: Any, blocks: Any, count: int) -> tuple[list[Any], ...]:
    def entries(what: str, value: Any) -> list[Any]:
        if value is None:
            return [None] * count
        if (found := checks.entries(what, value)) is None or len(found) != count:
            raise InvalidRequest(f"{what} of a batch must hold one entry for each of {count} sequences")
        return found

    if getattr(depths, "ndim", None) == 1 or (isinstance(depths, list | tuple) and all(map(np.isscalar, depths))):
        depths = [depths] * count
    if isinstance(blocks, list | tuple) and len(blocks) == 2 and isinstance(blocks[0], numbers.Integral):
        blocks = [None if visible is None else (blocks[0], visible) for visible in entries("blocks", blocks[1])]
    return entries("mask", mask), entries("depths", depths), entries("blocks", blocks)
