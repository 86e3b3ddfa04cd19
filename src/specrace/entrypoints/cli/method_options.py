"""The flags that say which methods `bench` compares. A method is a drafter, a rule and a tree."""

import itertools
import shlex
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import typer

from specrace.entrypoints.cli.engine_options import EngineOptions
from specrace.errors import SpecraceError

_option = partial(typer.Option, rich_help_panel="Methods: repeat a flag to compare its values", metavar="NAME")
_PARTS = ("draft", "rule", "tree")
_METHOD_HELP = (
    "One method, as 'name=LABEL draft=NAME rule=NAME tree=NAME', in place of all combinations. "
    "What it leaves out comes from the other flags."
)


@dataclass(frozen=True, kw_only=True)
class MethodOptions:
    draft: Annotated[list[str] | None, _option(help="A drafter, as in generate.", show_default="auto")] = None
    rule: Annotated[list[str] | None, _option(help="A rule, as in generate.", show_default="race")] = None
    tree: Annotated[list[str] | None, _option(help="A tree, as in generate.", show_default="auto")] = None
    method: Annotated[list[str] | None, _option(metavar="TEXT", help=_METHOD_HELP)] = None

    def by_name(self, common: EngineOptions) -> dict[str, EngineOptions]:
        """Return each method's options. Plain decoding is always timed, so `none` counts only if it is alone."""
        listed = [_parsed(text) for text in self.method or [""]]
        for part in _PARTS:
            if getattr(self, part) and all(part in each for each in listed):
                raise SpecraceError(f"--{part} does nothing, since every --method names its own {part}; drop it")

        methods: dict[str, EngineOptions] = {}
        for given in listed:
            choices = [
                [given[part]] if part in given else getattr(self, part) or [getattr(common, part)] for part in _PARTS
            ]
            for draft, rule, tree in itertools.product(*choices):
                options = replace(common, draft=draft, rule=rule, tree=tree)
                name = given.get("name") or _name(options, common)
                if methods.setdefault(name, options) != options:
                    raise SpecraceError(f"several methods are named {name}; give each --method a name of its own")
        drafted = {name: each for name, each in methods.items() if each.draft.strip().lower() != "none"}
        return _with_acceptance_where_needed(drafted or methods)


def _parsed(text: str) -> dict[str, str]:
    try:
        items = [word.partition("=") for word in shlex.split(text)]
    except ValueError as error:
        raise SpecraceError(f"--method is {text!r}, which cannot be split into words: {str(error).lower()}") from None
    given = {key: value for key, _, value in items if key in ("name", *_PARTS) and value}
    if len(given) < len(items):
        raise SpecraceError(
            f"--method is {text!r}; write name=, draft=, rule= and tree= at most once each, "
            """as in 'name="Prompt lookup" draft=lookup tree=chain:8'"""
        )
    return given


def _name(options: EngineOptions, defaults: EngineOptions) -> str:
    chosen = [getattr(options, part) for part in ("rule", "tree") if getattr(options, part) != getattr(defaults, part)]
    return ", ".join([options.draft, *chosen])


def _with_acceptance_where_needed(methods: dict[str, EngineOptions]) -> dict[str, EngineOptions]:
    """Only `optimal:K` takes --acceptance. If no method has that tree, the flag stays, to be refused."""
    optimal = {name for name, each in methods.items() if each.tree.startswith("optimal:")} or set(methods)
    return {name: each if name in optimal else replace(each, acceptance=None) for name, each in methods.items()}
