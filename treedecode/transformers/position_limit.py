"""Works out a model's positions and how many tokens it can take, and refuses a prompt of more."""

from typing import Any

from ..errors import InvalidRequest

OFFSET_TYPES = (
    "camembert",
    "data2vec-text",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
)


def first_position(config: Any) -> int:
    """RoBERTa and its copies number their positions from after the padding token's id."""
    return config.pad_token_id + 1 if config.model_type in OFFSET_TYPES else 0


def position_limit(config: Any) -> int | None:
    text = config.get_text_config(decoder=True)
    limit, rope = getattr(text, "max_position_embeddings", None), getattr(text, "rope_parameters", None) or {}
    if (full := rope.get("full_attention") or {}).get("rope_type") == "yarn":  # Gemma 3's linear one is in its limit.
        rope = full
    if limit and rope.get("rope_type") in ("linear", "yarn"):  # These are often turned on without raising the limit.
        limit = max(limit, int((rope.get("original_max_position_embeddings") or limit) * (rope.get("factor") or 1)))
    return limit and limit - first_position(config)


def check_position_limit(config: Any, prompt_tokens: int, new_tokens: int, max_model_len: int | None) -> None:
    limit, has_rope = position_limit(config), getattr(config.get_text_config(decoder=True), "rope_parameters", None)
    if limit and (max_model_len or 0) > limit and not has_rope:
        raise InvalidRequest(f"max_model_len (--max-model-len) cannot exceed the {limit} positions of this model")
    if (limit := max_model_len or limit) and prompt_tokens + new_tokens > limit:
        raise InvalidRequest(
            f"{prompt_tokens} tokens of prompt and up to {new_tokens} new ones exceed the model's position limit of "
            f"{limit}: shorten the text, lower max_new_tokens (--max-new-tokens), or raise max_model_len "
            "(--max-model-len) if the model was trained for more"
        )
