"""Lets several commands share options.

Typer reads a command's options from its signature, so sharing them would mean repeating them. Instead a group of
options is a dataclass, and a command takes the whole group as one parameter. Its `Annotated` fields are its flags.
"""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

import typer

from specrace.entrypoints.cli import console
from specrace.errors import InvalidValueError, SpecraceError

_COMPARABLE = ("draft", "rule", "tree")  # `bench` compares repeated values, so users try that with other commands.
_FILES = ("response_format", "prediction", "prompts")  # A later value replaces an earlier one, with a notice.
_ADDITIVE = ("system", "tools")  # Whoever repeats these means all the values, so that is refused.


def switch(flag: str, help: str, panel: str | None = None, **settings: Any) -> Any:
    """Make an option that takes no value."""
    return typer.Option(flag, help=help, rich_help_panel=panel, **settings)


def _flags_of(group: type) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(group).parameters
    return {name: each for name, each in parameters.items() if get_origin(each.annotation) is Annotated}


def flag_values(group: object) -> dict[str, Any]:
    return {name: getattr(group, name) for name in _flags_of(type(group))}


def _as_repeatable(flag: inspect.Parameter) -> inspect.Parameter:
    """Typer would keep only the last value of a repeated flag, and say nothing."""
    _, option = get_args(flag.annotation)
    default = None if flag.default is None else [flag.default]
    return flag.replace(annotation=Annotated[list[str] | None, option], default=default)


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return the command as typer should see it, with each dataclass parameter replaced by that group's flags.

    If two groups have a flag of the same name, the first gets it, and the second keeps its default.
    """
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in own.items() if dataclasses.is_dataclass(each.annotation)
    }
    flags: dict[str, dict[str, inspect.Parameter]] = {}
    for name, group in groups.items():
        taken = {flag for earlier in flags.values() for flag in earlier}
        flags[name] = {flag: each for flag, each in _flags_of(group).items() if flag not in taken}
    parameters = [each for name in own for each in flags.get(name, {name: own[name]}).values()]
    single = [each.name for each in parameters if each.name in _COMPARABLE and isinstance(each.default, str)]
    single += [parameter.name for parameter in parameters if parameter.name in _FILES + _ADDITIVE]
    parameters = [_as_repeatable(each) if each.name in single else each for each in parameters]

    @functools.wraps(command)
    def flattened(**values: Any) -> None:
        repeated = {flag: values[flag] for flag in single if len(set(values[flag] or ())) > 1}
        if doubled := next((flag for flag in _ADDITIVE if flag in repeated), None):
            raise SpecraceError(f"--{doubled} takes one value, and has several; join them, or drop some")
        values |= {flag: values[flag][-1] if values[flag] else None for flag in single}
        try:
            for name, group in groups.items():
                values[name] = group(**{flag: values.pop(flag) for flag in flags[name]})
                if hasattr(values[name], "follow_if_asked"):
                    values[name].follow_if_asked()
            for flag, given in repeated.items():
                if flag in _FILES and given[-1] != "json" and not os.path.exists(given[-1]):  # noqa: PTH110
                    continue  # The error will name the file.
                advice = "; `specrace bench` compares several" if flag in _COMPARABLE else ""
                console.say(f"Only the last --{flag.replace('_', '-')} counts, which is {given[-1]}{advice}")
            command(**values)
        except InvalidValueError as error:  # The library calls it top_p, but the user typed --top-p.
            if any(error.name in each for each in flags.values()):
                raise SpecraceError(f"--{error.name.replace('_', '-')} {error.complaint}") from None
            raise

    signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters])
    flattened.__signature__ = signature  # type: ignore[attr-defined]
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flattened
