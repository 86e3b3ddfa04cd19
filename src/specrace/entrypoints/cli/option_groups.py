"""Options that several commands share.

Typer reads a command's options from its signature, so sharing them would mean repeating them. Instead a group of
options is a dataclass, and a command takes the whole group as one parameter.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer

from specrace.errors import SpecraceError


def switch(flag: str, help: str, **settings: Any) -> Any:
    """An option that takes no value. The blank metavar keeps typer's help from suggesting one."""
    return typer.Option(flag, help=help, metavar=" ", **settings)


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer should see it: each dataclass parameter is replaced by that class's fields."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def flattened(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            if hasattr(values[name], "follow_if_asked"):
                values[name].follow_if_asked()
        command(**values)

    signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters])
    flattened.__signature__ = signature  # type: ignore[attr-defined]
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flattened


@contextmanager
def naming_flags(group: Any) -> Iterator[None]:
    """The library says "top_p is 2"; the user typed --top-p."""
    try:
        yield
    except SpecraceError as error:
        name, _, rest = str(error).partition(" is ")
        if name not in {field.name for field in dataclasses.fields(group)}:
            raise
        raise SpecraceError(f"--{name.replace('_', '-')} is {rest}") from None
