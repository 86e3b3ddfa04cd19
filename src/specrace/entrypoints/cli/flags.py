"""Our kinds of click's option and command. The help lists flags by section, and errors name the flag that was typed.

Commands share flags as lists. A command takes its own flags as parameters, and the shared ones as `**flags`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click
from click.core import ParameterSource
from click.types import OptionHelpExtra

from specrace.entrypoints.cli import console
from specrace.errors import InvalidValueError, SpecraceError
from specrace.utils.checks import Real, Whole, checked

Flags = Mapping[str, Any]
_TYPES = {"N": int, "X": float}


class Flag(click.Option):
    """As in the docs, the metavar N is a whole number and X any number. A flag without a metavar is a switch.

    A `Whole` or a `Real` in place of the metavar stands for N or X, and gives the bounds of the value.
    `unset` tells the help what happens without the flag. `pick` gets the flag and all its values, and returns one.
    """

    def __init__(
        self,
        names: str,
        metavar: str | Whole | Real | None,
        help: str,
        *,
        section: str = "Options",
        unset: str | None = None,
        pick: Callable[[str, Sequence[str]], str] | None = None,
        **settings: Any,
    ) -> None:
        if isinstance(metavar, Whole | Real):
            bounds, metavar = metavar, "N" if isinstance(metavar, Whole) else "X"
            settings["callback"] = lambda _, __, value: None if value is None else checked(bounds, value, names)
        settings |= {"is_flag": True} if metavar is None else {"metavar": metavar, "type": _TYPES.get(metavar, str)}
        if pick is not None:  # Otherwise click keeps the last value, and says nothing.
            settings |= {"multiple": True, "callback": lambda _, __, values: pick(names, values) if values else None}
        super().__init__(names.split(), help=help, show_default=metavar is not None, **settings)
        self.section, self._unset = section, unset

    def get_help_extra(self, ctx: click.Context) -> OptionHelpExtra:
        extra = super().get_help_extra(ctx)
        if self._unset is not None:
            extra.setdefault("default", self._unset)
        return extra


class Command(click.Command):
    def get_help_option_names(self, ctx: click.Context) -> list[str]:
        return ["-h", "--help"]  # click keeps the names from a command's first context, which may have no parent.

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for flag in self.get_params(ctx):
            if isinstance(flag, click.Option) and (record := flag.get_help_record(ctx)):
                sections.setdefault(flag.section if isinstance(flag, Flag) else "Options", []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=24)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InvalidValueError as error:
            if error.name not in ctx.params:
                raise
            raise SpecraceError(f"--{error.name.replace('_', '-')} {error.complaint}") from None


def first_given(*names: str) -> str | None:
    """Return the first of these flags that is on the command line."""
    context = click.get_current_context()
    sources = {name: context.get_parameter_source(flag.name) for flag in context.command.params for name in flag.opts}
    return next((name for name in names if sources.get(name) is ParameterSource.COMMANDLINE), None)


def last_method(flag: str, values: Sequence[str]) -> str:
    if len(set(values)) > 1:
        console.say(f"Only the last {flag} counts, which is {values[-1]}; `specrace bench` compares several")
    return values[-1]


def last_file(flag: str, values: Sequence[str]) -> str:
    """A file that is missing gets no notice, since the error will name it."""
    if len(set(values)) > 1 and (values[-1] == "json" or os.path.exists(values[-1])):  # noqa: PTH110
        console.say(f"Only the last {flag} counts, which is {values[-1]}")
    return values[-1]


def only_value(flag: str, values: Sequence[str]) -> str:
    """Whoever repeats such a flag means all its values."""
    if len(set(values)) > 1:
        raise SpecraceError(f"{flag} takes one value, and has several; join them, or drop some")
    return values[0]
