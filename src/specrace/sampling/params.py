"""How one request samples and when it stops."""

import dataclasses
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from specrace.errors import SpecraceError
from specrace.sampling import reply_forms
from specrace.utils.checks import check_bool, check_float, check_int, invalid_value


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Logits pass through bias, penalties, grammar, temperature, top-k, top-p and min-p, in that order.

    The first five fields follow the model's generation_config.json when left at None, and are otherwise off.
    """

    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 is off
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None  # for tokens in the prompt or the output; 1 is off
    presence_penalty: float = 0.0  # taken from the logit of each token in the output
    frequency_penalty: float = 0.0  # the same, once per occurrence
    logit_bias: Mapping[int, float] | None = dataclasses.field(default=None, hash=False)  # by id; -inf bans a token
    seed: int | None = None  # None draws one, which the result reports
    max_tokens: int | None = None  # None runs to the end of the text or of the context
    min_tokens: int = 0  # until the reply has this many, stop tokens are banned and stop strings are passed over
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # report each token's log-probability, with this many of the likeliest tokens
    prompt_logprobs: bool = False  # the same for the prompt's tokens, which rules out taking them from a cache
    prediction: str | None = None  # text that the output should resemble; like any draft, it changes only the speed
    trace: bool = False  # report each round's tree and outcome
    # These four take what OpenAI's API takes.
    response_format: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)
    tools: Sequence[Mapping[str, Any]] | None = dataclasses.field(default=None, hash=False)
    tool_choice: str | Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)  # None is "auto"
    parallel_tool_calls: bool = True

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            checked = field.default if value is None else _CHECKS[field.name](field.name, value)
            object.__setattr__(self, field.name, checked)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise invalid_value("min_tokens", self.min_tokens, f"at most max_tokens, which is {self.max_tokens}")
        reply_forms.check_choice_is_offered(self.tool_choice, self.tools or ())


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


_CHECKS: dict[str, Callable[[str, object], object]] = {
    "temperature": partial(check_float, least=0),
    "top_k": partial(check_int, least=0),
    "top_p": partial(check_float, least=0, most=1, above=True),
    "min_p": partial(check_float, least=0, most=1),
    "repetition_penalty": partial(check_float, least=0.001, most=1000),
    "presence_penalty": partial(check_float, least=-1000, most=1000),
    "frequency_penalty": partial(check_float, least=-1000, most=1000),
    "logit_bias": _bias,
    "seed": partial(check_int, least=-(2**63), most=2**64 - 1),
    "max_tokens": partial(check_int, least=1),
    "min_tokens": partial(check_int, least=0),
    "stop": _stop_strings,
    "stop_token_ids": _token_ids,
    "ignore_eos": check_bool,
    "prediction": _text,
    "trace": check_bool,
    "prompt_logprobs": check_bool,
    "logprobs": partial(check_int, least=0),
    "response_format": reply_forms.response_format,
    "tools": reply_forms.tools,
    "tool_choice": reply_forms.tool_choice,
    "parallel_tool_calls": check_bool,
}
_OFF: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def with_defaults(params: SamplingParams, generation_config: Mapping[str, Any]) -> SamplingParams:
    """Return a copy with a seed, with the five fields that a model may set, and with the model's own stop strings."""
    suggested = {name: generation_config[name] for name in _OFF if generation_config.get(name) is not None}
    asks_to_sample = any(getattr(params, name) is not None for name in ("top_k", "top_p", "min_p"))
    if generation_config.get("do_sample") is False and not asks_to_sample:
        suggested["temperature"] = 0.0
    defaults: dict[str, Any] = _OFF | suggested | {"seed": secrets.randbits(32)}
    changes = {name: value for name, value in defaults.items() if getattr(params, name) is None}
    try:
        if (own_stops := generation_config.get("stop_strings")) and not params.ignore_eos:
            changes["stop"] = tuple(dict.fromkeys([*params.stop, *_stop_strings("stop_strings", own_stops)]))
        return dataclasses.replace(params, **changes)
    except SpecraceError as error:
        raise SpecraceError(f"in the model's generation_config.json, {error}. Pass a value of your own") from None
