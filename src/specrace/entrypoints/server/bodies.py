"""The two request bodies. A field that is neither listed here nor inert is refused, so none is ignored by mistake.

The ranges of sampling fields are SamplingParams' to check. pydantic describes every faulty entry of a collection,
which can take seconds, so each collection has its size checked first or stops at its first fault.
"""

import difflib
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Strict, ValidationError, model_validator

from specrace.entrypoints.server import inert_fields, limits
from specrace.entrypoints.server.errors import ApiError


def _whole_float_as_int(value: object) -> object:
    """JSON has one type of number, and some clients write 40 as 40.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _check_num_biases(value: object) -> object:
    """pydantic would count the entries of an object only after it has checked them all."""
    if isinstance(value, dict | list) and len(value) > limits.BIASES:
        raise ValueError(f"it should have at most {limits.BIASES} items, not {len(value)}")
    return value


_WHOLE = BeforeValidator(_whole_float_as_int)
_Int = Annotated[int, _WHOLE]
_Limit = Annotated[int, Field(ge=-1), _WHOLE]  # -1 means no limit
_Top = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS), _WHOLE]
_ShortText = Annotated[str, Field(max_length=limits.STOP_CHARS)]
_Tokens = Annotated[list[int], Field(fail_fast=True)]
_Object = dict[str, Any]

_Bias = float | Literal[False]  # false bans the token
_BiasById = dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], _Bias]
_BiasPairs = list[Annotated[tuple[int | _ShortText, _Bias], Strict(False)]]  # llama.cpp's form, by id or by text


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: object) -> object:
        """Clients write null for a field that is not set."""
        if isinstance(data, dict) and len(data) > limits.FIELDS:
            raise ValueError(f"it has more than {limits.FIELDS} fields")
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class StreamOptions(_Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's: with include_usage, each chunk has its choice's counts so far
    include_obfuscation: bool = False  # padding of chunks, which is no part of the output


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Prediction(_Strict):
    type: Literal["content"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class StructuredOutputs(_Strict):
    json_schema: _Object = Field(alias="json")


class Body(_Strict):
    model_config = ConfigDict(json_schema_extra=inert_fields.add_to_schema)

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=limits.CHOICES), _WHOLE] = 1
    seed: _Int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: _Limit | None = None
    max_completion_tokens: _Limit | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[_BiasById | _BiasPairs, BeforeValidator(_check_num_biases)] = {}
    stop: _ShortText | Annotated[list[_ShortText], Field(max_length=limits.STOPS)] = []
    response_format: _Object | None = None
    prediction: Prediction | None = None

    # vLLM's.
    top_k: _Int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: _Int = 0
    stop_token_ids: Annotated[list[int], Field(max_length=limits.BIASES)] = []
    ignore_eos: bool = False
    return_token_ids: bool = False
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Object | None = None

    # llama.cpp's.
    n_predict: _Limit | None = None
    repeat_penalty: float | None = None
    repeat_last_n: _Limit = -1
    json_schema: _Object | None = None

    @property
    def token_limit(self) -> int | None:
        """The most tokens that a choice may have, under whichever of its three names the limit was given."""
        given = (self.n_predict, self.max_completion_tokens, self.max_tokens)
        return next((limit for limit in given if limit not in (None, -1)), None)


class CompletionBody(Body):
    prompt: str | _Tokens | Annotated[list[str | _Tokens], Field(max_length=limits.REPLIES)]
    logprobs: _Top | None = None
    echo: bool = False
    best_of: _Int | None = None
    suffix: Literal[""] = ""
    add_special_tokens: bool = True

    @property
    def token_limit(self) -> int | None:
        is_unset = self.n_predict is self.max_completion_tokens is self.max_tokens is None
        return 16 if is_unset else super().token_limit


class ChatBody(Body):
    messages: Annotated[list[_Object], Field(min_length=1, max_length=limits.MESSAGES)]
    logprobs: bool = False
    top_logprobs: _Top | None = None
    tools: Annotated[list[_Object], Field(max_length=limits.TOOLS)] = []
    tool_choice: str | _Object | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: _ShortText | None = None
    modalities: Annotated[list[Literal["text"]], Field(max_length=1)] = ["text"]

    # vLLM's.
    chat_template_kwargs: _Object = {}
    documents: Annotated[list[_Object], Field(max_length=limits.MESSAGES)] = []
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    add_special_tokens: Literal[False] = False  # the template writes them
    echo: Literal[False] = False


_Kind = TypeVar("_Kind", bound=Body)
_NESTED: dict[str, type[BaseModel]] = {"stream_options": StreamOptions, "prediction": Prediction}


def parse_body(kind: type[_Kind], data: object) -> _Kind:
    """Check parsed JSON against `ChatBody` or `CompletionBody`. Raises a ApiError that names the first fault."""
    if not isinstance(data, dict):
        raise ApiError(400, "the body is not a JSON object; send one with the request's fields")
    try:
        return kind.model_validate(inert_fields.without_inert_fields(data))
    except ValidationError as error:
        faults = error.errors(include_input=False, include_url=False)
    # A misspelt field also leaves the right one missing, so it is reported first.
    if unknown := next((fault for fault in faults if fault["type"] == "extra_forbidden"), None):
        raise _unknown_field(kind, [str(part)[:100] for part in unknown["loc"]])
    # Where several types would do, the one that the value has gives the telling complaint.
    own = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
    fault = next((fault for fault in own if not fault["type"].endswith("_type")), own[0])
    name = str(fault["loc"][0])[:100] if fault["loc"] else None
    raise ApiError(400, f"{name or 'the body'} is not valid: {fault['msg'].removeprefix('Value error, ')}", param=name)


def _unknown_field(kind: type[Body], path: list[str]) -> ApiError:
    known = [*kind.model_fields, *inert_fields.HINTS, *inert_fields.NEUTRAL_VALUES]
    if len(path) > 1:
        known = list(_NESTED[path[0]].model_fields) if len(path) == 2 and path[0] in _NESTED else []
    matches = difflib.get_close_matches(path[-1].lower(), known, n=1, cutoff=0.75)
    remedy = f"did you mean {matches[0]}?" if matches else "drop it"
    field = path[0] if len(path) == 1 else f"{path[0]}.{path[-1]}"
    return ApiError(400, f"{field} is not supported; {remedy}", param=path[0], code="unsupported_parameter")
