"""What passes between the front process and the ranks, besides the scheduler's orders and events."""

from ..transformers.batching.messages import Message


class Setup(Message):
    """This is the first message to the front, which answers with `Ready` or with `Failed`."""

    source: str  # The tokenizer is in this folder or on the hub under this name.
    revision: str | None
    name: str
    api_key: str
    chat_template: str | None
    vocabulary: int
    max_model_len: int
    limit_reason: str  # This tells a user whose prompt is too long what sets `max_model_len`.
    max_num_seqs: int
    end_tokens: list[int]
    defaults: dict[str, float]  # These are the fields of `Sampling` that the model's generation config sets.
    state_dir: str | None = None


class Ready(Message): ...


class Load(Message):
    """The ranks send this at most ten times a second, and once more when they fall idle."""

    running: int
    waiting: int
    cache_usage: float  # This is the share of the cache that is in use, from 0 to 1.
    pauses: int  # Requests have been paused so often since the start.
