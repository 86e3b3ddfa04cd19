"""How one request samples and when it stops. The annotations of `SamplingParams` state what each field may hold."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, NamedTuple, get_type_hints

from pydantic import AfterValidator, Field, PlainValidator, ValidateAs

from specrace.errors import SpecraceError
from specrace.sampling import reply_forms as forms
from specrace.utils.checks import MustBe, Real, Whole, check_fields, checked, invalid_value

_TokenId = Annotated[int, Whole(0)]
_Bias = Annotated[
    Annotated[float, Real(-1e6, 1e6)] | Annotated[float, Field(le=-math.inf)],
    MustBe("a number from -1000000 to 1000000, or -inf"),
]
_TokenIds = Annotated[tuple[_TokenId, ...], Field(strict=False), MustBe("a list of token ids, from 0 up")]
_Stop = Annotated[str, Field(min_length=1)]
_Stops = Annotated[
    Annotated[_Stop, AfterValidator(lambda stop: (stop,))] | Annotated[tuple[_Stop, ...], Field(strict=False)],
    MustBe("a list of strings, none of them empty or with a lone surrogate"),
]
_Json = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The settings of one request. Making one checks every field and copies its value, and None means the default.

    Logits pass through bias, penalties, grammar, temperature, top-k, top-p and min-p, in that order. If left at None,
    `temperature`, `top_k`, `top_p`, `min_p` and the three penalties follow the model's generation_config.json, and
    are off if that does not set them.

    Attributes:
        temperature: 0 means greedy decoding.
        top_k: 0 turns it off.
        repetition_penalty: It applies to tokens in the prompt or the output, and 1 turns it off.
        presence_penalty: It is subtracted from the logit of each token that is in the output.
        frequency_penalty: It is subtracted once for each time that the token occurs in the output.
        logit_bias: It maps token ids to numbers that are added to their logits. A bias of -inf bans the token.
        seed: With None, a seed is drawn at random, and the completion reports it.
        max_tokens: With None, the reply runs to the end of the text or of the context.
        min_tokens: Until the reply has this many tokens, stop tokens are banned and stop strings are passed over.
        thinking_budget: After this many tokens of thought, a chat's reply closes its thought. None means no limit.
        include_stop_str_in_output: The text keeps the stop string or the stop token that ended it.
        skip_special_tokens: If False, the text spells out special tokens.
        logprobs: Report each token's log-probability, with this many of the likeliest tokens at its position.
        prompt_logprobs: Report them for the prompt's tokens too.
        prediction: This is text that the output should resemble. Like any draft, it changes only the speed.
        trace: Report each round's tree and outcome.
        receipt: Report a record from which anybody with the model can check the reply.
        response_format, tools, tool_choice, parallel_tool_calls: These take what OpenAI's API takes. A `tool_choice`
            of None means "auto". A format may also be {"type": "choice", "choice": [...]}, or a regex or a grammar.
    """

    temperature: Annotated[float, Real(0)] | None = None
    top_k: Annotated[int, Whole(0)] | None = None
    top_p: Annotated[float, Real(0, 1, above=True)] | None = None
    min_p: Annotated[float, Real(0, 1)] | None = None
    repetition_penalty: Annotated[float, Real(0.001, 1000)] | None = None
    presence_penalty: Annotated[float, Real(-1000, 1000)] | None = None
    frequency_penalty: Annotated[float, Real(-1000, 1000)] | None = None
    logit_bias: Mapping[_TokenId, _Bias] | None = field(default=None, hash=False)
    seed: Annotated[int, Whole(-(2**63), 2**64 - 1)] | None = None
    max_tokens: Annotated[int, Whole(1)] | None = None
    min_tokens: Annotated[int, Whole(0)] = 0
    thinking_budget: Annotated[int, Whole(0)] | None = None
    stop: Annotated[str | Sequence[str], ValidateAs(_Stops, tuple)] = ()
    stop_token_ids: Annotated[Sequence[int], ValidateAs(_TokenIds, tuple)] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: Annotated[int, Whole(0)] | None = None
    prompt_logprobs: bool = False
    prediction: str | None = None
    trace: bool = False
    receipt: bool = False
    response_format: Annotated[_Json | None, PlainValidator(forms.response_format)] = field(default=None, hash=False)
    tools: Annotated[Sequence[_Json] | None, PlainValidator(forms.tools)] = field(default=None, hash=False)
    tool_choice: Annotated[str | _Json | None, PlainValidator(forms.tool_choice)] = field(default=None, hash=False)
    parallel_tool_calls: bool = True

    def __post_init__(self) -> None:
        for name, spec in SAMPLING_FIELDS.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, spec.default)
        check_fields(self)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise invalid_value("min_tokens", self.min_tokens, f"at most max_tokens, which is {self.max_tokens}")
        forms.check_choice_is_offered(self.tool_choice, self.tools or ())


class FieldSpec(NamedTuple):
    type: Any  # The type without its checks, such as `int | None`.
    default: object


_TYPES = get_type_hints(SamplingParams)
SAMPLING_FIELDS = {spec.name: FieldSpec(_TYPES[spec.name], spec.default) for spec in fields(SamplingParams)}
_OFF: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_OFF |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
MODEL_SET_FIELDS = tuple(_OFF)  # A model's generation config may set these.
_CONVERSATIONAL: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}  # As in llama.cpp.


def changed_fields(params: SamplingParams) -> dict[str, Any]:
    """Return the fields that do not have their default."""
    return {name: value for name, value in vars(params).items() if value != SAMPLING_FIELDS[name].default}


def conversational_sampling(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sampling for a person's chat with a model whose files set none, and an empty dict for any other."""
    is_greedy = generation_config.get("do_sample") is False
    is_set = is_greedy or any(generation_config.get(name) is not None for name in _CONVERSATIONAL)
    return {} if is_set else dict(_CONVERSATIONAL)


def limit_and_seed(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `max_tokens` and the `seed` that an Ollama model sets for the requests that have none."""
    given = generation_config.get("request_defaults")
    return {name: given[name] for name in ("max_tokens", "seed") if isinstance(given, dict) and name in given}


def with_defaults(params: SamplingParams, generation_config: Mapping[str, Any]) -> SamplingParams:
    """Return a copy with a seed, with the fields that a model may set, and with the model's own stop strings."""
    suggested = {name: generation_config[name] for name in _OFF if generation_config.get(name) is not None}
    asks_to_sample = any(getattr(params, name) is not None for name in ("top_k", "top_p", "min_p"))
    if generation_config.get("do_sample") is False and not asks_to_sample:
        suggested["temperature"] = 0.0
    defaults: dict[str, Any] = _OFF | suggested | {"seed": secrets.randbits(32)} | limit_and_seed(generation_config)
    changes = {name: value for name, value in defaults.items() if getattr(params, name) is None}
    try:
        if (own_stops := generation_config.get("stop_strings")) and not params.ignore_eos:
            changes["stop"] = tuple(dict.fromkeys([*params.stop, *checked(_Stops, own_stops, "stop_strings")]))
        return replace(params, **changes)
    except SpecraceError as error:
        raise SpecraceError(f"in the model's generation_config.json, {error}. Pass a value of your own") from None
