"""A flag for each field of SamplingParams. An unset flag is None, which leaves the choice to the model."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Annotated, Any

import typer

from specrace.entrypoints.cli.console import typed_text
from specrace.entrypoints.cli.option_groups import switch
from specrace.errors import SpecraceError
from specrace.sampling.params import SamplingParams
from specrace.utils.checks import check_choice
from specrace.utils.user_files import read_json, read_text

_PANEL = "Sampling"
_option = partial(typer.Option, rich_help_panel=_PANEL)
_float = partial(_option, metavar="X")
_OWN = "the model's, or off"  # The model's generation config may set it.
_int = partial(_option, metavar="N")
_file = partial(_option, metavar="FILE")


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    temperature: Annotated[
        float | None,
        _float("--temperature", "--temp", help="Higher is more random; 0 is greedy.", show_default="the model's, or 1"),
    ] = None
    top_k: Annotated[int | None, _int(help="Keep the N likeliest tokens; 0 is off.", show_default=_OWN)] = None
    top_p: Annotated[
        float | None, _float(help="Keep the likeliest tokens, up to a total probability of X.", show_default=_OWN)
    ] = None
    min_p: Annotated[
        float | None, _float(help="Keep tokens at least X times as likely as the best.", show_default=_OWN)
    ] = None
    seed: Annotated[int | None, _int(help="The same seed gives the same reply.", show_default="random")] = None
    max_tokens: Annotated[int | None, _int(help="The most tokens of a reply.", show_default="no limit")] = None
    min_tokens: Annotated[int | None, _int(help="Let nothing stop the reply before N tokens.")] = None
    stop: Annotated[list[str] | None, _option(metavar="TEXT", help="End before this text. Repeatable.")] = None
    stop_token_ids: Annotated[list[str] | None, _option(metavar="ID,...", help="End at any of these tokens.")] = None
    ignore_eos: Annotated[bool, switch("--ignore-eos", "Go on past the end of the text.", _PANEL)] = False
    repetition_penalty: Annotated[
        float | None, _float(help="Above 1, discourage the tokens seen so far.", show_default=_OWN)
    ] = None
    presence_penalty: Annotated[
        float | None, _float(help="Lower the logit of each token in the reply by X.", show_default=_OWN)
    ] = None
    frequency_penalty: Annotated[
        float | None, _float(help="Lower it by X for each time that the token occurs.", show_default=_OWN)
    ] = None
    logit_bias: Annotated[list[str] | None, _option(metavar="ID=X,...", help="Add X to a logit; -inf bans.")] = None
    logprobs: Annotated[int | None, _int(help="Put log-probabilities in the JSON, with N alternatives.")] = None
    prompt_logprobs: Annotated[
        bool, switch("--prompt-logprobs", "Put the prompt's log-probabilities in the JSON.", _PANEL)
    ] = False
    prediction: Annotated[str | None, _file(help="Text like the expected reply. It changes only the speed.")] = None
    trace: Annotated[bool, switch("--trace", "Put each round's tree in the JSON.", _PANEL)] = False
    response_format: Annotated[str | None, _file(help="A JSON schema for the reply, or json for any object.")] = None
    tools: Annotated[str | None, _file(help="Functions that the model may call, in JSON.")] = None
    tool_choice: Annotated[str | None, _option(metavar="CHOICE", help="auto, none, required or a tool's name.")] = None
    parallel_tool_calls: Annotated[str, _option(metavar="yes|no", help="Allow several calls in a reply.")] = "yes"

    def check_no_details(self, remedy: str = "use `specrace generate --json`") -> None:
        """Refuse the flags that add details to a reply's JSON, for a command that prints no such JSON."""
        given = {"--logprobs": self.logprobs is not None, "--prompt-logprobs": self.prompt_logprobs}
        for flag, is_given in (given | {"--trace": self.trace}).items():
            if is_given:
                raise SpecraceError(f"{flag} shows only in the JSON of a single reply; {remedy}")

    def params_for_many(self, **defaults: Any) -> SamplingParams:
        """Return the params of a command that runs many prompts and shows no reply. `defaults` fill unset flags."""
        self.check_no_details()
        if self.prediction is not None:
            remedy = 'for bench, put a "prediction" in the --prompts file'
            raise SpecraceError(f"--prediction suits only one prompt; {remedy}")
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self.params(), **unset)

    def params(self) -> SamplingParams:
        parsed: dict[str, Any] = {
            "stop": [typed_text(stop, "--stop") for stop in self.stop or []],
            "stop_token_ids": [_token_id(item) for item in _items(self.stop_token_ids)],
            "logit_bias": dict(_bias(item) for item in _items(self.logit_bias)) or None,
            "prediction": None if self.prediction is None else read_text(self.prediction),
            "response_format": None if self.response_format is None else _response_format(self.response_format),
            "tools": None if self.tools is None else _required_json(self.tools),
            "tool_choice": _tool_choice(self.tool_choice),
            "parallel_tool_calls": check_choice("parallel_tool_calls", self.parallel_tool_calls, ("yes", "no"))
            == "yes",
        }
        return SamplingParams(**asdict(self) | parsed)


def _items(values: list[str] | None) -> list[str]:
    """A list may be written with commas, by repeating the flag, or both."""
    return [item for value in values or [] for item in value.split(",")]


def _token_id(item: str) -> int:
    try:
        return int(item)
    except ValueError:
        raise SpecraceError(f"--stop-token-ids has {item!r}; write whole numbers, such as 2,198") from None


def _bias(item: str) -> tuple[int, float]:
    token, _, bias = item.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise SpecraceError(f"--logit-bias has {item!r}; write token id=bias, such as 198=2.5,42=-inf") from None


def _response_format(path: str) -> object:
    """The file holds a bare schema, or OpenAI's object around one."""
    if path == "json":
        return {"type": "json_object"}
    given = _required_json(path)
    if isinstance(given, dict) and given.get("type") in ("text", "json_object", "json_schema"):
        return given
    if not isinstance(given, dict):
        raise SpecraceError(f'{path} holds no JSON schema; write an object, such as {{"type": "array"}}')
    return {"type": "json_schema", "json_schema": {"schema": given}}


def _tool_choice(choice: str | None) -> object:
    is_function = choice not in (None, "auto", "none", "required")
    return {"type": "function", "function": {"name": choice}} if is_function else choice


def _required_json(path: str) -> object:
    if (value := read_json(path)) is None:  # SamplingParams would take it for an unset field.
        raise SpecraceError(f"{path} holds only null; fill it in, or drop the option")
    return value
