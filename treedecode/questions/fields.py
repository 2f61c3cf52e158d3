"""The settings of one question, in a request to the model server or in a file. A null counts as absent."""

from typing import Annotated, Any, ClassVar, TypeVar

import pydantic
from pydantic import Field

from ..errors import InvalidRequest

MOST_CHOICES = 64
MOST_STOP_STRINGS = 256
LONGEST_STOP_STRING = 256
MOST_LISTED_IDS = 1024  # This limits `logit_bias` and `stop_token_ids`.

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Otherwise a million wrong items give a million errors.
StopString = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP_STRING)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]


class InvalidField(InvalidRequest):
    def __init__(self, field: str, problem: str, code: str | None = None) -> None:
        super().__init__(f"{field}: {problem}")
        self.field, self.code = field, code


class Fields(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    problems: ClassVar[dict[str, str]] = {}  # These replace pydantic's message for a field.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class SamplingFields(Fields):
    max_tokens: int | None = Field(None, ge=0)
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: Share | None = None
    top_k: int | None = Field(None, ge=-1)
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[Annotated[str, Field(pattern="^-?[0-9]{1,18}$")], Annotated[float, Field(ge=-100, le=100)]] = (
        Field({}, max_length=MOST_LISTED_IDS)
    )
    seed: int | None = None
    stop: Items[StopString] = Field([], max_length=MOST_STOP_STRINGS)
    stop_token_ids: Items[int] = Field([], max_length=MOST_LISTED_IDS)
    ignore_eos: bool = False

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] * bool(stop) if isinstance(stop, str) else stop


Kind = TypeVar("Kind", bound=Fields)


def validated(kind: type[Kind], fields: dict[str, Any]) -> Kind:
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        field = _path(fields, first["loc"], first["type"] == "missing")
        if first["type"] == "extra_forbidden":
            raise InvalidField(field, "this field is not supported; remove it", "unsupported_parameter") from None
        raise InvalidField(field, kind.problems.get(field, first["msg"])) from None


def _path(value: Any, location: tuple[Any, ...], is_missing: bool) -> str:
    """Leaves out the names that pydantic gives to the members of a union."""
    steps = []
    for step in location:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            steps.append(step)
            value = value[step]
    return ".".join(map(str, [*steps, location[-1]] if is_missing else steps))[:200]
