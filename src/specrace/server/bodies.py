"""The two request bodies. A field that is not listed is refused, so none that would change the output is ignored.

The ranges of sampling fields are SamplingParams' to check.
"""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from specrace.server import limits
from specrace.server.errors import Refusal

_Stop = Annotated[str, Field(max_length=limits.STOP_CHARS)]
_Tokens = Annotated[list[int], Field(fail_fast=True)]
_Top = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Object = dict[str, Any]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: object) -> object:
        """Clients write null for a field that is not set."""
        if isinstance(data, dict) and len(data) > 100:
            raise ValueError("it has more fields than there are")
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class StreamOptions(_Strict):
    include_usage: bool = False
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


class Body(_Strict):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[_TokenKey, float], Field(max_length=limits.BIASES)] = {}
    stop: _Stop | Annotated[list[_Stop], Field(max_length=limits.STOPS)] = []
    response_format: _Object | None = None
    prediction: Prediction | None = None
    user: str | None = None

    # Beyond OpenAI's.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop_token_ids: Annotated[list[int], Field(max_length=limits.BIASES)] = []
    ignore_eos: bool = False
    return_token_ids: bool = False


class CompletionBody(Body):
    prompt: str | _Tokens | Annotated[list[str | _Tokens], Field(max_length=limits.REPLIES)]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: _Top | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""


class ChatBody(Body):
    messages: Annotated[list[_Object], Field(min_length=1, max_length=limits.MESSAGES)]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: _Top | None = None
    tools: Annotated[list[_Object], Field(max_length=limits.TOOLS)] = []
    tool_choice: str | _Object | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: _Object = {}
    modalities: Annotated[list[Literal["text"]], Field(max_length=1)] = ["text"]

    # These are about a provider's books, not about the output.
    store: bool = False
    metadata: _Object = {}
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: _Object = {}
    prompt_cache_retention: str | None = None


_Kind = TypeVar("_Kind", bound=Body)


def parse_body(kind: type[_Kind], data: object) -> _Kind:
    """Check parsed JSON against `ChatBody` or `CompletionBody`. Raises a Refusal that names the first fault."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        faults = error.errors(include_input=False, include_url=False)
    name = str(faults[0]["loc"][0])[:100] if faults[0]["loc"] else None
    if faults[0]["type"] == "extra_forbidden":
        field = ".".join(map(str, faults[0]["loc"]))[:100]
        raise Refusal(400, f"{field} is not supported; drop it", param=name, code="unsupported_parameter")
    # Where several types would do, the one that the value has gives the telling complaint.
    own = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
    fault = next((fault for fault in own if not fault["type"].endswith("_type")), own[0])
    raise Refusal(400, f"{name or 'the body'} is not valid: {fault['msg']}", param=name)
