"""The keywords of `attend` and `decode`."""

from typing import Any, NamedTuple

from .. import checks
from ..errors import InvalidRequest


class Options(NamedTuple):
    scale: float | None = None
    causal: bool = True
    return_lse: bool = False


DEFAULTS = Options()


def parse_options(given: dict[str, Any]) -> Options:
    if not given:
        return DEFAULTS
    checks.known_keywords("option", given, Options._fields)
    scale = given.get("scale")
    if scale is not None:
        scale = checks.number("scale", scale)
        if abs(scale) > 3e38:
            raise InvalidRequest(f"scale must fit float32, and {scale} does not")
    causal = checks.flag("causal", given.get("causal", True))
    return Options(scale, causal, checks.flag("return_lse", given.get("return_lse", False)))
