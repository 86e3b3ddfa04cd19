"""The bodies of chat and completion requests, onto which the other dialects are translated too, and their parsing.

A field that is not listed here is refused, so none is ignored by mistake.

The sampling fields have only their types checked here. `SamplingParams` checks their ranges, once the conventions of
other servers, such as -1 for no limit, have been applied.

Clients of OpenAI, vLLM, llama.cpp and Ollama often send every setting that they know, whatever its value. So some
fields are accepted and ignored. A field may be ignored only if that cannot make a reply wrong.
"""

import json
import re
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import numpy as np
import pydantic
from pydantic import BeforeValidator, Field

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import ApiError
from specrace.errors import InvalidValueError, UnsupportedFieldError
from specrace.utils.checks import FAIL_FAST, JsonObject, checked

Json = dict[str, Any]
SYSTEM_ROLES = ("system", "developer")
_Kind = TypeVar("_Kind", bound=JsonObject)
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")], _DEPTH_STEPS[list(b"]}")] = 1, -1
# A quote within a string is escaped, so the pattern matches only whole fields.
_ATTACHMENT = re.compile(
    r'("(?:data|url|image_url|audio_url|file_data|result)": ?"|"images": ?\[ ?")'
    r'(?:data:[^",\\]{0,100},)?[A-Za-z0-9+/=]{1024,}+"'
)

# Fields that are accepted with any value.
_HINTS = (
    # Notes for a provider's records.
    *("user", "safety_identifier", "metadata", "store", "request_id", "session_id"),
    # Wishes about caching, scheduling and the pace of a stream.
    *("service_tier", "priority", "keep_alive", "id_slot", "n_keep", "cache_prompt", "n_cache_reuse"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "stream_interval", "sse_ping_interval"),
    *("timings_per_token", "return_progress", "speculative.n_max", "speculative.n_min", "speculative.p_min"),
    # A hint, which no model has to follow.
    "verbosity",
    # Settings of spoken replies, which `modalities` keeps switched off.
    "audio",
    # Settings of features that _NEUTRAL_VALUES keeps switched off.
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "adaptive_decay"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "spaces_between_special_tokens"),
)

# Fields that are accepted only with a value that asks for what the server does anyway.
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    # llama.cpp's fields.
    "typical_p": [1],
    "tfs_z": [1],
    "top_n_sigma": [-1, 0],
    "dynatemp_range": [0],
    "xtc_probability": [0],
    "dry_multiplier": [0],
    "mirostat": [0],
    "adaptive_target": [-1],
    "min_keep": [0, 1],
    "penalize_nl": [True],
    "n_probs": [0],
    "post_sampling_probs": [False],
    "return_tokens": [False],
    "n_indent": [0],
    "t_max_predict_ms": [0, -1],
    "lora": [[]],
    "reasoning_format": ["auto", "deepseek"],
    # vLLM's fields.
    "use_beam_search": [False],
    "length_penalty": [1],
    "bad_words": [[]],
    "include_reasoning": [True],
    # OpenAI's fields.
    "functions": [[]],
    "function_call": ["none", "auto"],
}


def _whole_float_as_int(value: object) -> object:
    """JSON has one type of number, and some clients write 40 as 40.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def at_most(limit: int) -> BeforeValidator:
    """Return a check of an object's size. pydantic would count the entries only after it has checked them all."""

    def check(value: object) -> object:
        if isinstance(value, dict | list) and len(value) > limit:
            raise ValueError(f"have at most {limit} items")
        return value

    return BeforeValidator(check)


_WHOLE = BeforeValidator(_whole_float_as_int)
_Integer = Annotated[int, _WHOLE]
_Limit = Annotated[int, Field(ge=-1), _WHOLE]  # -1 means no limit.
Count = Annotated[int, Field(ge=1), _WHOLE]
_Top = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS), _WHOLE]
ShortText = Annotated[str, Field(max_length=limits.STOP_CHARS)]
_Tokens = Annotated[list[int], FAIL_FAST]
_Choices = Annotated[list[str], FAIL_FAST]
Messages = Annotated[list[Json], Field(min_length=1, max_length=limits.MESSAGES)]
Tools = Annotated[list[Json], Field(max_length=limits.TOOLS)]

_Bias = float | Literal[False]  # A bias of false bans the token.
_BiasById = dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], _Bias]
_BiasPairs = list[Annotated[tuple[int | ShortText, _Bias], pydantic.Strict(False)]]  # llama.cpp's form.


class StreamOptions(JsonObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # With include_usage, each chunk has its choice's counts so far, as in vLLM.
    include_obfuscation: bool = False  # Padding of chunks is no part of the output.


class _ModerationRule(JsonObject):
    mode: Literal["score"]


class _ModerationPolicy(JsonObject):
    input: _ModerationRule | None = None
    output: _ModerationRule | None = None


class Moderation(JsonObject):
    """No scores are reported. A policy that blocks is refused, since its client would trust the reply to be checked."""

    hints = ("model",)

    policy: _ModerationPolicy | None = None


class TextPart(JsonObject):
    hints = ("prompt_cache_breakpoint",)

    type: Literal["text"]
    text: str


class Prediction(JsonObject):
    type: Literal["content"]
    content: str | Annotated[list[TextPart], FAIL_FAST]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class StructuredOutputs(JsonObject):
    hints = ("disable_any_whitespace", "disable_fallback")  # Our JSON has no free white space.
    neutral_values = {"disable_additional_properties": [False]}

    json_schema: Json | None = Field(default=None, alias="json")
    json_object: bool = False
    choice: _Choices | None = None
    regex: str | None = None
    grammar: str | None = None


class _SamplingFields(JsonObject):
    """The fields that have the same name and type in `SamplingParams`. The last five are vLLM's."""

    seed: _Integer | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    thinking_budget: _Limit | None = None
    top_k: _Integer | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: _Integer | None = None
    ignore_eos: bool | None = None


class GenerationBody(_SamplingFields):
    """Every dialect takes these fields."""

    # A coding agent asks for its maker's models by default, and in side requests whichever model its user chose. So an
    # unknown name that starts with this pattern means the default model.
    default_names: ClassVar[str | None] = None

    model: str | None = None
    stream: bool = False
    speculative: bool = True
    reuse: bool = True
    trace: bool = False
    receipt: bool = False
    cache_salt: Annotated[str, Field(min_length=1, max_length=limits.SALT_CHARS)] | None = None  # As in vLLM.


class Body(GenerationBody):
    hints = _HINTS
    neutral_values = _NEUTRAL_VALUES

    n: Annotated[int, Field(ge=1, le=limits.CHOICES), _WHOLE] = 1
    stream_options: StreamOptions = StreamOptions()
    max_tokens: _Limit | None = None
    max_completion_tokens: _Limit | None = None
    logit_bias: Annotated[_BiasById | _BiasPairs, at_most(limits.BIASES)] = {}
    stop: ShortText | Annotated[list[ShortText], Field(max_length=limits.STOPS)] = []
    response_format: Json | None = None
    prediction: Prediction | None = None

    # vLLM's fields.
    stop_token_ids: Annotated[list[int], Field(max_length=limits.BIASES)] = []
    return_token_ids: bool = False
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | None = None
    guided_choice: _Choices | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    thinking_token_budget: _Limit | None = None

    # llama.cpp's fields.
    n_predict: _Limit | None = None
    repeat_penalty: float | None = None
    repeat_last_n: _Limit = -1
    json_schema: Json | None = None
    grammar: str = ""
    reasoning_budget_tokens: _Limit | None = None
    thinking_budget_tokens: _Limit | None = None

    def sampling_fields(self) -> dict[str, Any]:
        """Return a new dict of the fields that SamplingParams has too. Only the budget's -1 is None already."""
        budget = _first_limit(
            self.thinking_budget, self.thinking_token_budget, self.reasoning_budget_tokens, self.thinking_budget_tokens
        )
        names = *_SamplingFields.model_fields, "skip_special_tokens", "include_stop_str_in_output"
        return {name: getattr(self, name) for name in names} | {"thinking_budget": budget}

    @property
    def token_limit(self) -> int | None:
        """The most tokens that a choice may have, under whichever of its three names the limit was given."""
        return _first_limit(self.n_predict, self.max_completion_tokens, self.max_tokens)


def _first_limit(*given: int | None) -> int | None:
    return next((limit for limit in given if limit not in (None, -1)), None)


class ScoredBody(Body):
    """A chat or a completion, whose response has a place for vLLM's log-probabilities."""

    prompt_logprobs: _Top | None = None
    return_tokens_as_token_ids: bool = False


class CompletionBody(ScoredBody):
    prompt: str | _Tokens | Annotated[list[str | _Tokens], Field(max_length=limits.CHOICES)]
    logprobs: _Top | None = None
    echo: bool = False
    best_of: _Integer | None = None
    suffix: str = ""
    add_special_tokens: bool = True

    @property
    def usual_limit(self) -> int | None:
        """The limit for a request that names none, unless the server has one. -1 does not count as none here."""
        return 16 if self.n_predict is self.max_completion_tokens is self.max_tokens is None else None


class ChatBody(ScoredBody):
    remedies = {"web_search_options": "this server cannot search, so put what the model needs in the messages"}

    messages: Messages
    moderation: Moderation | None = None
    logprobs: bool = False
    top_logprobs: _Top | None = None
    tools: Tools = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: ShortText | None = None
    modalities: Annotated[list[Literal["text"]], Field(max_length=1)] = ["text"]

    # vLLM's fields.
    chat_template_kwargs: Json = {}
    documents: Annotated[list[Json], Field(max_length=limits.MESSAGES)] = []
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    add_special_tokens: Literal[False] = False  # The template writes them.
    echo: Literal[False] = False


def parse_json(body: bytearray) -> object:
    """Count the brackets first, which bounds the time and memory of parsing.

    Python's parser holds the interpreter's lock until it is done, so a thread alone would not keep the event loop free.
    """
    try:
        text = body.decode(json.detect_encoding(body))
        if len(body) > limits.BODY_BYTES:
            text = _without_attachments(text)
        _check_brackets(text.encode())
        return json.loads(text)
    except UnicodeDecodeError as error:
        raise ApiError(400, f"the body is not JSON ({error.reason} at byte {error.start}); send UTF-8") from None
    except json.JSONDecodeError as error:
        raise ApiError(400, f"the body is not JSON ({error.msg} at character {error.pos})") from None
    except ValueError:  # Python refuses to convert an integer of thousands of digits.
        raise ApiError(400, "the body has a number with too many digits") from None


def _without_attachments(text: str) -> str:
    """Agents resend every picture of a session. The model sees none, so they do not count against the body's limit."""
    rest = _ATTACHMENT.sub(r'\1(base64 data, left out)"', text)
    if len(rest) > limits.BODY_BYTES or len(rest.encode()) > limits.BODY_BYTES:
        raise ApiError(413, f"the body is larger than {limits.BODY_BYTES} bytes without its attachments; send less")
    return rest


def _check_brackets(utf8: bytes) -> None:
    codes = np.frombuffer(utf8.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_quoted = np.logical_xor.accumulate(codes == ord('"'))
    steps = _DEPTH_STEPS[codes] * ~is_quoted
    if np.cumsum(steps, dtype=np.int32).max(initial=0) > limits.NESTING:
        raise ApiError(400, f"the body is nested deeper than {limits.NESTING} levels; flatten it")
    if np.count_nonzero(steps == 1) > limits.CONTAINERS:
        raise ApiError(400, f"the body has more than {limits.CONTAINERS} arrays and objects; send less")


def parse_body(kind: type[_Kind], data: object) -> _Kind:
    """Check parsed JSON against a kind of body. Raise an ApiError that names the first fault."""
    if not isinstance(data, dict):
        raise ApiError(400, "the body is not a JSON object; send one with the request's fields")
    try:
        body: _Kind = checked(kind, data)
    except InvalidValueError as error:
        field = error.name if error.name in data else error.field
        code = "unsupported_parameter" if isinstance(error, UnsupportedFieldError) else None
        raise ApiError(400, str(error), param=None if field == "the body" else field, code=code) from None
    return body
