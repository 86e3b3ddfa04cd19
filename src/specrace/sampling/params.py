"""How one request samples and when it stops.

Each field of `SamplingParams` is annotated with its range, or with the function that checks it. That is the only place
where they are stated: the server's request bodies and the rows of batch jobs read them from `SAMPLING_FIELDS`. pydantic
could do this job, but importing it and building the model would add a tenth to the start-up of a small model.
"""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, NamedTuple, get_args

from specrace.errors import SpecraceError
from specrace.sampling import reply_forms
from specrace.utils.checks import check_bool, check_float, check_int, invalid_value


class _Float(NamedTuple):
    least: float
    most: float = math.inf
    above: bool = False  # If so, `least` itself is refused.

    def __call__(self, name: str, value: object) -> float:
        return check_float(name, value, self.least, self.most, above=self.above)


class _Int(NamedTuple):
    least: int
    most: int | None = None

    def __call__(self, name: str, value: object) -> int:
        return check_int(name, value, self.least, self.most)


def _bias(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise invalid_value(name, value, "a mapping from token ids to numbers")
    return {
        check_int(f"a token id in {name}", token, 0): (
            -math.inf if bias == -math.inf else check_float(f"{name}[{token}]", bias, -1e6, 1e6)
        )
        for token, bias in value.items()
    }


def _stop_strings(name: str, value: object) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, Sequence) or not all(isinstance(stop, str) and stop for stop in stops):
        raise invalid_value(name, value, "a list of strings, none of them empty")
    return tuple(stops)


def _token_ids(name: str, value: object) -> tuple[int, ...]:
    if not isinstance(value, list | tuple | set | frozenset | range):
        raise invalid_value(name, value, "a list of token ids")
    return tuple(check_int(f"an id in {name}", token, 0) for token in value)


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise invalid_value(name, value, "a string")
    return value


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
        logprobs: Report each token's log-probability, with this many of the likeliest tokens at its position.
        prompt_logprobs: Report them for the prompt's tokens too. The prompt is then never taken from the prefix cache.
        prediction: This is text that the output should resemble. Like any draft, it changes only the speed.
        trace: Report each round's tree and outcome.
        response_format, tools, tool_choice, parallel_tool_calls: These take what OpenAI's API takes. A `tool_choice`
            of None means "auto".
    """

    temperature: Annotated[float | None, _Float(0)] = None
    top_k: Annotated[int | None, _Int(0)] = None
    top_p: Annotated[float | None, _Float(0, 1, above=True)] = None
    min_p: Annotated[float | None, _Float(0, 1)] = None
    repetition_penalty: Annotated[float | None, _Float(0.001, 1000)] = None
    presence_penalty: Annotated[float | None, _Float(-1000, 1000)] = None
    frequency_penalty: Annotated[float | None, _Float(-1000, 1000)] = None
    logit_bias: Annotated[Mapping[int, float] | None, _bias] = field(default=None, hash=False)
    seed: Annotated[int | None, _Int(-(2**63), 2**64 - 1)] = None
    max_tokens: Annotated[int | None, _Int(1)] = None
    min_tokens: Annotated[int, _Int(0)] = 0
    stop: Annotated[str | Sequence[str], _stop_strings] = ()
    stop_token_ids: Annotated[Sequence[int], _token_ids] = ()
    ignore_eos: Annotated[bool, check_bool] = False
    logprobs: Annotated[int | None, _Int(0)] = None
    prompt_logprobs: Annotated[bool, check_bool] = False
    prediction: Annotated[str | None, _text] = None
    trace: Annotated[bool, check_bool] = False
    response_format: Annotated[Mapping[str, Any] | None, reply_forms.response_format] = field(default=None, hash=False)
    tools: Annotated[Sequence[Mapping[str, Any]] | None, reply_forms.tools] = field(default=None, hash=False)
    tool_choice: Annotated[str | Mapping[str, Any] | None, reply_forms.tool_choice] = field(default=None, hash=False)
    parallel_tool_calls: Annotated[bool, check_bool] = True

    def __post_init__(self) -> None:
        for name, (_, check, default) in SAMPLING_FIELDS.items():
            value = getattr(self, name)
            object.__setattr__(self, name, default if value is None else check(name, value))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise invalid_value("min_tokens", self.min_tokens, f"at most max_tokens, which is {self.max_tokens}")
        reply_forms.check_choice_is_offered(self.tool_choice, self.tools or ())


class FieldSpec(NamedTuple):
    type: Any
    check: Callable[[str, object], object]  # It takes the field's name and value, and returns the value to store.
    default: object


SAMPLING_FIELDS = {each.name: FieldSpec._make([*get_args(each.type), each.default]) for each in fields(SamplingParams)}
_OFF: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_OFF |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
MODEL_SET_FIELDS = tuple(_OFF)  # A model's generation config may set these.
_CONVERSATIONAL: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}  # As in llama.cpp.


def conversational_sampling(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sampling for a person's chat with a model whose files set none, and an empty dict for any other."""
    is_greedy = generation_config.get("do_sample") is False
    is_set = is_greedy or any(generation_config.get(name) is not None for name in _CONVERSATIONAL)
    return {} if is_set else dict(_CONVERSATIONAL)


def with_defaults(params: SamplingParams, generation_config: Mapping[str, Any]) -> SamplingParams:
    """Return a copy with a seed, with the fields that a model may set, and with the model's own stop strings."""
    suggested = {name: generation_config[name] for name in _OFF if generation_config.get(name) is not None}
    asks_to_sample = any(getattr(params, name) is not None for name in ("top_k", "top_p", "min_p"))
    if generation_config.get("do_sample") is False and not asks_to_sample:
        suggested["temperature"] = 0.0
    defaults: dict[str, Any] = _OFF | suggested | {"seed": secrets.randbits(32)}
    changes = {name: value for name, value in defaults.items() if getattr(params, name) is None}
    try:
        if (own_stops := generation_config.get("stop_strings")) and not params.ignore_eos:
            changes["stop"] = tuple(dict.fromkeys([*params.stop, *_stop_strings("stop_strings", own_stops)]))
        return replace(params, **changes)
    except SpecraceError as error:
        raise SpecraceError(f"in the model's generation_config.json, {error}. Pass a value of your own") from None
