"""Lets several commands share options.

Typer reads a command's options from its signature, so sharing them would mean repeating them. Instead a group of
options is a dataclass, and a command takes the whole group as one parameter. Its `Annotated` fields are its flags.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_origin

import typer

from specrace.errors import InvalidValueError, SpecraceError


def switch(flag: str, help: str, panel: str | None = None, **settings: Any) -> Any:
    """Make an option that takes no value. The blank metavar keeps typer's help from suggesting one."""
    return typer.Option(flag, help=help, metavar=" ", rich_help_panel=panel, **settings)


def _flags_of(group: type) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(group).parameters
    return {name: each for name, each in parameters.items() if get_origin(each.annotation) is Annotated}


def flag_values(group: object) -> dict[str, Any]:
    return {name: getattr(group, name) for name in _flags_of(type(group))}


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return the command as typer should see it, with each dataclass parameter replaced by that group's flags."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in own.items() if dataclasses.is_dataclass(each.annotation)
    }
    flags = {name: _flags_of(group) for name, group in groups.items()}
    parameters = [each for name in own for each in flags.get(name, {name: own[name]}).values()]

    @functools.wraps(command)
    def flattened(**values: Any) -> None:
        try:
            for name, group in groups.items():
                values[name] = group(**{flag: values.pop(flag) for flag in flags[name]})
                if hasattr(values[name], "follow_if_asked"):
                    values[name].follow_if_asked()
            command(**values)
        except InvalidValueError as error:  # The library calls it top_p, but the user typed --top-p.
            if any(error.name in each for each in flags.values()):
                raise SpecraceError(f"--{error.name.replace('_', '-')} {error.complaint}") from None
            raise

    signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters])
    flattened.__signature__ = signature  # type: ignore[attr-defined]
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flattened
