"""The flags that say how a prompt goes into the model's chat template."""

import json
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from specrace.entrypoints.cli.console import say, typed_text
from specrace.entrypoints.cli.flags import Flag, Flags, first_given, only_value
from specrace.errors import SpecraceError

if TYPE_CHECKING:
    from specrace.tokenizer import Tokenizer

_THINKING = "enable_thinking"
_template = partial(Flag, section="Chat template")

TEMPLATE_FLAGS = [
    Flag("--system", "TEXT", "The system message.", pick=only_value),
    _template("--no-think", None, "Ask the model not to reason first."),
    _template("--template-arg", "KEY=VALUE", "A template variable: JSON, or else text. Repeatable.", multiple=True),
]
PROMPT_FLAGS = [*TEMPLATE_FLAGS, _template("--raw", None, "Continue each prompt as it is, with no chat template.")]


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
