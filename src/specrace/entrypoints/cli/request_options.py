"""The flags that shape a request: how its prompt goes into the chat template, and how its reply is sampled.

Each field of SamplingParams has a flag. An unset flag is None, which leaves the choice to the model.
"""

import json
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from specrace.entrypoints.cli.console import say, typed_text
from specrace.entrypoints.cli.flags import Flag, Flags, first_given, last_file, only_value
from specrace.errors import SpecraceError
from specrace.sampling.params import SAMPLING_FIELDS, SamplingParams, conversational_sampling
from specrace.sampling.reply_forms import TEXT_FORMS
from specrace.utils.checks import check_choice
from specrace.utils.user_files import read_json, read_text

if TYPE_CHECKING:
    from specrace.tokenizer import Tokenizer

_THINKING = "enable_thinking"
_template = partial(Flag, section="Chat template")
_sampling = partial(Flag, section="Sampling")
_OWN = "the model's, or off"  # The model's generation config may set it.

TEMPLATE_FLAGS = [
    Flag("--system", "TEXT", "The system message.", pick=only_value),
    _template("--no-think", None, "Ask the model not to reason first."),
    _template("--template-arg", "KEY=VALUE", "A template variable: JSON, or else text. Repeatable.", multiple=True),
]
PROMPT_FLAGS = [*TEMPLATE_FLAGS, _template("--raw", None, "Continue each prompt as it is, with no chat template.")]
# Only a command that can print a reply's JSON, or that has a single prompt, takes these flags.
REPLY_FLAGS = [
    _sampling("--logprobs", "N", "Put log-probabilities in the JSON, with N alternatives."),
    _sampling("--prompt-logprobs", None, "Put the prompt's log-probabilities in the JSON."),
    _sampling("--trace", None, "Put each round's tree in the JSON."),
    _sampling("--prediction", "FILE", "Text like the expected reply. It changes only the speed.", pick=last_file),
]


def sampling_flags(*, is_conversational: bool = False) -> list[Flag]:
    unset = {"temperature": "the model's, or 1", "top_k": _OWN, "top_p": _OWN, "min_p": _OWN}
    if is_conversational:
        unset = {name: f"the model's; {value} if it sets none" for name, value in conversational_sampling({}).items()}
    return [
        Flag("--temperature --temp", "X", "Higher is more random; 0 is greedy.", unset=unset["temperature"]),
        Flag("--max-tokens", "N", "The most tokens of a reply.", unset="no limit"),
        Flag("--seed", "N", "The same seed gives the same reply.", unset="random"),
        _sampling("--top-k", "N", "Keep the N likeliest tokens; 0 is off.", unset=unset["top_k"]),
        _sampling("--top-p", "X", "Keep the likeliest tokens, up to a total probability of X.", unset=unset["top_p"]),
        _sampling("--min-p", "X", "Keep tokens at least X times as likely as the best.", unset=unset["min_p"]),
        _sampling("--min-tokens", "N", "Let nothing stop the reply before N tokens."),
        _sampling("--thinking-budget", "N", "Close a model's thought after N tokens.", unset="no limit"),
        _sampling("--stop", "TEXT", "End before this text. Repeatable.", multiple=True),
        _sampling("--stop-token-ids", "ID,...", "End at any of these tokens.", multiple=True),
        _sampling("--ignore-eos", None, "Go on past the end of the text."),
        _sampling("--include-stop-str-in-output", None, "Keep the stop that ended the reply."),
        _sampling("--skip-special-tokens", "yes|no", "Leave special tokens out of the text.", default="yes"),
        _sampling("--repetition-penalty", "X", "Above 1, discourage the tokens seen so far.", unset=_OWN),
        _sampling("--presence-penalty", "X", "Lower the logit of each token in the reply by X.", unset=_OWN),
        _sampling("--frequency-penalty", "X", "Lower it by X for each time that the token occurs.", unset=_OWN),
        _sampling("--logit-bias", "ID=X,...", "Add X to a logit; -inf bans.", multiple=True),
        _sampling("--response-format", "FILE", "A JSON schema for the reply, or json for any object.", pick=last_file),
        _sampling("--choice", "TEXT", "Reply with one of these texts. Repeatable.", multiple=True),
        _sampling("--regex", "PATTERN", "Reply with text that matches this regular expression.", pick=only_value),
        _sampling("--grammar", "FILE", "A grammar for the reply, in GBNF or Lark.", pick=only_value),
        _sampling("--tools", "FILE", "Functions that the model may call, in JSON.", pick=only_value),
        _sampling("--tool-choice", "CHOICE", "auto, none, required or a tool's name."),
        _sampling("--parallel-tool-calls", "yes|no", "Allow several calls in a reply.", default="yes"),
    ]


def sampling_params(flags: Flags) -> SamplingParams:
    given = {name: flags[name] for name in SAMPLING_FIELDS if flags.get(name) not in (None, ())}
    parsers: dict[str, Any] = {
        "stop": lambda stops: [typed_text(stop, "--stop") for stop in stops],
        "stop_token_ids": lambda lists: list(map(_token_id, _items(lists))),
        "logit_bias": lambda lists: dict(map(_bias, _items(lists))),
        "prediction": read_text,
        "response_format": _response_format,
        "tools": _required_json,
        "tool_choice": _tool_choice,
        "parallel_tool_calls": partial(_is_yes, "parallel_tool_calls"),
        "skip_special_tokens": partial(_is_yes, "skip_special_tokens"),
    }
    given |= {name: parse(given[name]) for name, parse in parsers.items() if name in given}
    for kind in (kind for kind in TEXT_FORMS if flags.get(kind) not in (None, ())):
        if "response_format" in given:
            raise SpecraceError("--response-format, --choice, --regex and --grammar each set the format; give only one")
        read: Any = read_text if kind == "grammar" else partial(typed_text, where=f"--{kind}")
        value = list(map(read, flags[kind])) if kind == "choice" else read(flags[kind])
        given["response_format"] = {"type": kind, kind: value}
    return SamplingParams(**given)


def _is_yes(name: str, word: str) -> bool:
    return check_choice(name, word, ("yes", "no")) == "yes"


def _items(values: Sequence[str]) -> list[str]:
    """A list may be written with commas, by repeating the flag, or both."""
    return [item for value in values for item in value.split(",")]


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
    if isinstance(given, dict) and given.get("type") in ("text", "json_object", "json_schema", *TEXT_FORMS):
        return given
    if not isinstance(given, dict):
        raise SpecraceError(f'{path} holds no JSON schema; write an object, such as {{"type": "array"}}')
    return {"type": "json_schema", "json_schema": {"schema": given}}


def _tool_choice(choice: str) -> object:
    is_function = choice not in ("auto", "none", "required")
    return {"type": "function", "function": {"name": choice}} if is_function else choice


def _required_json(path: str) -> object:
    if (value := read_json(path)) is None:  # SamplingParams would take it for an unset field.
        raise SpecraceError(f"{path} holds only null; fill it in, or drop the option")
    return value


class PromptFormat:
    """Turns a user's text into a chat, unless it is raw. `may_have_chats` says that even raw input may hold some."""

    def __init__(self, flags: Flags, *, may_have_chats: bool = False) -> None:
        self.raw: bool = flags.get("raw", False)
        if self.raw and (flag := first_given("--system", "--no-think", "--template-arg")):
            raise SpecraceError(f"{flag} needs the chat template, which --raw skips; drop one of them")
        if self.raw and flags["chat_template"] is not None and not may_have_chats:
            raise SpecraceError("--chat-template is a chat template, which --raw skips; drop one of them")
        system, self._no_think = flags["system"], flags["no_think"]
        self.opening = [] if system is None else [{"role": "system", "content": typed_text(system, "--system")}]
        self.variables = dict(_variable(typed_text(item, "--template-arg")) for item in flags["template_arg"])
        if self._no_think and self.variables.setdefault(_THINKING, False) is not False:
            raise SpecraceError(f"--no-think contradicts --template-arg {_THINKING}; drop one of them")

    def as_prompt(self, text: str) -> str | list[dict[str, str]]:
        return text if self.raw else [*self.opening, {"role": "user", "content": text}]

    def check_against(self, tokenizer: "Tokenizer") -> None:
        """Unless raw, refuse a model that has no template, and point out the options that its template ignores."""
        if not self.raw and not tokenizer.has_chat_template:
            raise SpecraceError(
                f"{tokenizer.name} has no chat template; use an instruct model, or --raw with any command but chat"
            )
        for name in self.variables:
            if not tokenizer.template_uses(name):
                flag = "--no-think" if self._no_think and name == _THINKING else f"--template-arg {name}"
                say(f"{flag} does nothing here: the chat template of {tokenizer.name} does not read {name}")


def _variable(item: str) -> tuple[str, Any]:
    name, equals, value = item.partition("=")
    if not equals or not name.isidentifier():
        raise SpecraceError(f"--template-arg is {item!r}; write KEY=VALUE, such as {_THINKING}=false")
    try:
        return name, json.loads(value, parse_constant=_not_json)
    except (ValueError, RecursionError):
        return name, value


def _not_json(word: str) -> NoReturn:
    """Python would read NaN and Infinity as numbers."""
    raise ValueError(word)
