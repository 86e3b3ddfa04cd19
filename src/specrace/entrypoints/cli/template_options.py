"""The options that go into the model's chat template."""

import json
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from specrace.entrypoints.cli import notices
from specrace.entrypoints.cli.option_groups import switch
from specrace.entrypoints.cli.prompt import typed_text
from specrace.errors import SpecraceError

if TYPE_CHECKING:
    from specrace.tokenizer import Tokenizer

Message = dict[str, str]
_PANEL = "Chat template"
_option = partial(typer.Option, rich_help_panel=_PANEL)
_THINKING = "enable_thinking"


@dataclass(frozen=True, kw_only=True)
class TemplateOptions:
    system: Annotated[str | None, _option(metavar="TEXT", help="The system message.")] = None
    no_think: Annotated[bool, switch("--no-think", "Ask the model not to reason first.", rich_help_panel=_PANEL)] = (
        False
    )
    template_arg: Annotated[
        list[str] | None, _option(metavar="KEY=VALUE", help="A template variable: JSON, or else text. Repeatable.")
    ] = None

    def check_unused(self) -> None:
        """For --raw."""
        given = {"--system": self.system is not None, "--no-think": self.no_think, "--template-arg": self.template_arg}
        for flag, is_given in given.items():
            if is_given:
                raise SpecraceError(f"{flag} needs the chat template, which --raw skips; drop one of them")

    def opening_messages(self) -> list[Message]:
        return [] if self.system is None else [{"role": "system", "content": typed_text(self.system, "--system")}]

    def variables(self) -> dict[str, Any]:
        variables = dict(_variable(typed_text(item, "--template-arg")) for item in self.template_arg or [])
        if self.no_think and variables.setdefault(_THINKING, False) is not False:
            raise SpecraceError(f"--no-think contradicts --template-arg {_THINKING}; drop one of them")
        return variables

    def check_against(self, tokenizer: "Tokenizer") -> None:
        """Refuse a model that has no template, and point out the options that its template ignores."""
        if not tokenizer.has_chat_template:
            raise SpecraceError(
                f"{tokenizer.name} has no chat template; use an instruct model, or --raw with any command but chat"
            )
        for name in self.variables():
            if not tokenizer.template_uses(name):
                flag = "--no-think" if self.no_think and name == _THINKING else f"--template-arg {name}"
                notices.say(f"{flag} does nothing here: the chat template of {tokenizer.name} doesn't read {name}")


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
