"""Works out what the front has to know of the model and of the job's limits."""

import re
from pathlib import Path
from typing import Any

from ..errors import InvalidRequest
from ..settings import ServiceSettings
from ..transformers.position_limit import check_position_limit, position_limit

MOST_RUNNING = 64
SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def read_template(path: Path | None) -> str | None:
    try:
        text = path.read_text("utf-8-sig") if path else None
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"cannot read the chat template {path} as UTF-8 text: {error}") from error
    if text is not None and not text.strip():
        raise InvalidRequest(f"the chat template {path} is empty")
    if text and re.match(r'\s*\{\s*"', text):
        raise InvalidRequest(f"the chat template {path} is JSON: extract its Jinja with `jq -r .chat_template`")
    return text


def length_limit(config: Any, settings: ServiceSettings, capacity: int) -> tuple[int, str]:
    """Returns the most tokens of a prompt and its answer, and what sets that limit."""
    wanted, positions = settings.max_model_len, position_limit(config)
    check_position_limit(config, 0, 0, wanted)
    advice = "add ranks, raise --cache-size, or choose --cache-dtype int8"
    if capacity < (wanted or 2):
        raise InvalidRequest(f"the cache holds {capacity} tokens, and {wanted or 2} are needed: {advice}")
    if wanted:
        return wanted, "the server's --max-model-len"
    if positions and positions <= capacity:
        return positions, "the model's positions"
    return capacity, "the size of the server's cache"


def sampling_defaults(model: Any) -> dict[str, float]:
    """These are the settings that the model's makers recommend."""
    configured = model.generation_config.to_diff_dict()
    return {name: configured[name] for name in SAMPLING_DEFAULTS if configured.get(name) is not None}
