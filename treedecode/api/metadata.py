"""Checks a sequence's metadata, which is sent and stored as JSON text."""

import json
from typing import Any

from .. import checks
from ..errors import InvalidRequest

MAX_BYTES, MAX_DEPTH = 64 << 10, 16


def metadata_text(metadata: Any) -> str:
    """Returns the JSON text, and refuses metadata that would not come back equal from it."""
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, dict):
        raise InvalidRequest(f"metadata must be a dict, not {checks.shown(metadata)}")
    if checks.nests_deeper(metadata, MAX_DEPTH):
        raise InvalidRequest(f"metadata may nest at most {MAX_DEPTH} deep")
    try:
        text = json.dumps(metadata, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"metadata must hold only what JSON can: {error}") from error
    if len(text) > MAX_BYTES:
        raise InvalidRequest(f"metadata takes {len(text)} bytes as JSON, and the limit is {MAX_BYTES}")
    if json.loads(text) != metadata:
        raise InvalidRequest("metadata would change on its way through JSON: use strings as keys, and lists for tuples")
    return text


def checked_text(text: Any) -> str:
    try:
        metadata = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest("metadata must be the JSON text of a map") from error
    return metadata_text(metadata)
