"""The flags that say where prompts come from, and how they go into the model's chat template."""

import json
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from specrace.analysis import BUILT_IN_PROMPTS, NamedPrompt
from specrace.entrypoints.cli.console import STDIN, say, typed_text
from specrace.entrypoints.cli.option_groups import switch
from specrace.entrypoints.cli.prompt_sources import input_is_waiting
from specrace.entrypoints.input_files.prompt_files import read_prompts
from specrace.errors import SpecraceError
from specrace.utils.checks import check_int

if TYPE_CHECKING:
    from specrace.tokenizer import Tokenizer

Message = dict[str, str]
_PANEL = "Chat template"
_option = partial(typer.Option, rich_help_panel=_PANEL)
_THINKING = "enable_thinking"
_PROMPTS_HELP = "JSON Lines, JSON, CSV, TSV, or a prompt a line."


@dataclass(frozen=True, kw_only=True)
class TemplateOptions:
    system: Annotated[str | None, _option(metavar="TEXT", help="The system message.")] = None
    no_think: Annotated[bool, switch("--no-think", "Ask the model not to reason first.", _PANEL)] = False
    template_arg: Annotated[
        list[str] | None, _option(metavar="KEY=VALUE", help="A template variable: JSON, or else text. Repeatable.")
    ] = None
    raw: bool = False  # `chat` has no such flag.

    def __post_init__(self) -> None:
        """Refuse bad values before a model loads."""
        given = {"--system": self.system is not None, "--no-think": self.no_think, "--template-arg": self.template_arg}
        for flag, is_given in given.items():
            if is_given and self.raw:
                raise SpecraceError(f"{flag} needs the chat template, which --raw skips; drop one of them")
        self.opening_messages()
        self.variables()

    def as_prompt(self, text: str) -> str | list[Message]:
        return text if self.raw else [*self.opening_messages(), {"role": "user", "content": text}]

    def opening_messages(self) -> list[Message]:
        return [] if self.system is None else [{"role": "system", "content": typed_text(self.system, "--system")}]

    def variables(self) -> dict[str, Any]:
        variables = dict(_variable(typed_text(item, "--template-arg")) for item in self.template_arg or [])
        if self.no_think and variables.setdefault(_THINKING, False) is not False:
            raise SpecraceError(f"--no-think contradicts --template-arg {_THINKING}; drop one of them")
        return variables

    def check_own_template(self, chat_template: object) -> None:
        if self.raw and chat_template is not None:
            raise SpecraceError("--chat-template is a chat template, which --raw skips; drop one of them")

    def check_against(self, tokenizer: "Tokenizer") -> None:
        """Unless raw, refuse a model that has no template, and point out the options that its template ignores."""
        if not self.raw and not tokenizer.has_chat_template:
            raise SpecraceError(
                f"{tokenizer.name} has no chat template; use an instruct model, or --raw with any command but chat"
            )
        for name in self.variables():
            if not tokenizer.template_uses(name):
                flag = "--no-think" if self.no_think and name == _THINKING else f"--template-arg {name}"
                say(f"{flag} does nothing here: the chat template of {tokenizer.name} does not read {name}")


@dataclass(frozen=True, kw_only=True)
class PromptOptions(TemplateOptions):
    raw: Annotated[bool, switch("--raw", "Continue each prompt as it is, with no chat template.")] = False


@dataclass(frozen=True, kw_only=True)
class PromptSetOptions(PromptOptions):
    """These are for the commands that measure over a set of prompts."""

    prompts: Annotated[str | None, typer.Option(metavar="FILE", help=_PROMPTS_HELP, show_default="14 built in")] = None
    limit: Annotated[int | None, typer.Option(metavar="N", help="Take only the first N prompts.")] = None
    per_category: Annotated[int | None, typer.Option(metavar="N", help="Take only the first N of a category.")] = None

    def read(self) -> list[NamedPrompt]:
        for flag, value in ("--limit", self.limit), ("--per-category", self.per_category):
            if value is not None:
                check_int(flag, value, 1)
        if self.prompts is None and input_is_waiting():
            say(f"The text on {STDIN} is not read; if it holds the prompts, add --prompts /dev/stdin")
        prompts, counts = [], Counter[str]()
        for prompt in read_prompts(BUILT_IN_PROMPTS if self.prompts is None else self.prompts):
            counts[prompt.category] += 1
            if self.per_category is None or counts[prompt.category] <= self.per_category:
                prompts.append(prompt)
        return prompts[: self.limit]

    def prepare(self, tokenizer: "Tokenizer") -> None:
        """Check the template, and stop its clock, so that a prompt is the same each time that it is rendered."""
        self.check_against(tokenizer)
        started = datetime.now()
        tokenizer.use_clock(lambda: started)

    def as_settings(self) -> dict[str, Any]:
        """Return what a saved result records about these flags."""
        template = {"messages": self.opening_messages(), "variables": self.variables()}
        chosen = {"prompts": self.prompts, "limit": self.limit, "per_category": self.per_category}
        return chosen | {"raw": self.raw, "template": template}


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
