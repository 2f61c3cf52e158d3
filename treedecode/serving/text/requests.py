"""The fields of each request. A null counts as absent, and a field that is not listed here is refused."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic_core
from pydantic import Field, model_validator

from ...errors import InvalidRequest
from ...questions.fields import Fields, Items, SamplingFields, validated
from ...transformers.batching.messages import MOST_TOP_LOGPROBS

MOST_MESSAGES = 16384
MOST_TOOLS = 512

TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]


class TextPart(Fields):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, part: Any) -> Any:
        if isinstance(part, dict) and part.get("type") in ("image_url", "input_audio", "video_url", "file"):
            raise ValueError(f"this server runs only the text side of a model, so it cannot take {part['type']}")
        return part


class CalledFunction(Fields):
    name: str
    arguments: str
    parsed_arguments: Any = None  # The openai package adds this and `index` to the calls that it hands back.


class PastToolCall(Fields):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[TextPart] | str | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[PastToolCall] = []
    tool_call_id: str | None = None
    annotations: Any = None  # This and `parsed` only describe the content of an earlier answer.
    parsed: Any = None


class FunctionName(Fields):
    name: str = Field(min_length=1, max_length=256)


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class NamedTool(Fields):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(Fields):
    definition: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool = False  # The schema is enforced either way.


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class Request(Fields):
    model: str | None = None


class GenerationRequest(Request, SamplingFields):
    response_format: ResponseFormat = ResponseFormat(type="text")
    cache_salt: str = Field("", max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These cannot change the answer.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    prompt_cache_key: Any = None
    safety_identifier: Any = None
    modalities: Items[Literal["text"]] = []


class Conversation(Request):
    """These are the fields that the chat template sees."""

    messages: Items[ChatMessage] = Field(min_length=1, max_length=MOST_MESSAGES)
    tools: Items[Tool] = Field([], max_length=MOST_TOOLS)
    document: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class ChatRequest(GenerationRequest, Conversation):
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tool_choice: NamedTool | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True


class CompletionRequest(GenerationRequest):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: Literal[1] = 1
    problems: ClassVar = {"prompt": "Input should be text, token ids, or a list of either"}


class TokenizeRequest(Conversation):
    messages: Items[ChatMessage] = Field([], max_length=MOST_MESSAGES)
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Request):
    tokens: Items[int]


Kind = TypeVar("Kind", bound=Request)


def parse(kind: type[Kind], body: bytes) -> Kind:
    try:
        fields = pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:  # This includes lone surrogates and very deep nesting.
        raise InvalidRequest(f"the request is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("the request must be a JSON object")
    return validated(kind, fields)
