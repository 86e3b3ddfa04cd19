"""The TOML file of `specrace serve`. Its keys are the command's flags, for all models or in a table for one.

A value goes through its flag's own conversion and checks, so the file and the command line cannot drift apart.
"""

import difflib
import json
import os
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from specrace.errors import InvalidValueError, SpecraceError
from specrace.utils.user_files import read_text

VERSION = 1
_MAY_BE_PATHS = ("model", "draft", "tokenizer")
Place = tuple[str, ...]  # The keys that lead to a value.


def usual_path() -> Path:
    return Path(click.get_app_dir("specrace")) / "config.toml"


class ConfigFile:
    """`common` and each table of `models` hold values by the names of the command's parameters.

    A model's table may have `aliases` too, and may not have the parameters that are `for_server_alone`.
    """

    def __init__(self, path: str | Path, for_server_alone: Collection[str]) -> None:
        self.path, self._text = path, read_text(path)
        self._context = click.get_current_context()
        options = [flag for flag in self._context.command.params if isinstance(flag, click.Option)]
        self._flags = {
            name[2:]: flag for flag in options for name in flag.opts if name[1] == "-" and name != "--config"
        }
        self._for_server_alone = for_server_alone
        self._places: dict[tuple[str | None, str], Place] = {}
        try:
            table = tomllib.loads(self._text)
        except (tomllib.TOMLDecodeError, RecursionError, ValueError) as error:
            raise SpecraceError(f"{path} is not valid TOML: {error}; correct it") from None
        if table.pop("version", VERSION) != VERSION:
            raise self._error(
                ("version",),
                f"this release reads only version {VERSION}; write version = {VERSION}, or upgrade specrace",
            )
        models = table.pop("models", {})
        if not isinstance(models, dict) or not all(isinstance(own, dict) for own in models.values()):
            raise self._error(("models",), 'write a table for each model, such as [models."owner/name"]')
        self.common = self._read(table, None)
        self.models = {name: self._read(own, name) for name, own in models.items()}

    def beside(self, name: str) -> str:
        """Return the path of what lies under this name in the file's folder, or else the name as it is."""
        path = Path(self.path).parent / os.path.expanduser(name)  # noqa: PTH111
        return str(path) if name and os.path.exists(path) else name  # noqa: PTH110

    @contextmanager
    def naming_lines(self, model: str | None, overridden: Collection[str]) -> Iterator[None]:
        """Add its line to an error about a value that came from the file."""
        try:
            yield
        except InvalidValueError as error:
            place = self._places.get((model, error.field)) or self._places.get((None, error.field))
            if place is None or error.field in overridden:
                raise
            raise self._error(place, f"{place[-1]} {error.complaint}") from None

    def _read(self, table: Mapping[str, Any], model: str | None) -> dict[str, Any]:
        values, others = {}, ["version", "models"] if model is None else ["aliases"]
        for key, value in table.items():
            place = (key,) if model is None else ("models", model, key)
            if key == "aliases" and model is not None:
                values[key] = [value] if isinstance(value, str) else value
                if not isinstance(values[key], list) or not all(name and isinstance(name, str) for name in values[key]):
                    raise self._error(place, 'aliases must be a list of names, such as ["coder"]')
            elif (flag := self._flags.get(key.replace("_", "-"))) is None or flag.name is None:
                near = difflib.get_close_matches(key.lower(), [*self._flags, *others], n=1)
                remedy = f"did you mean {near[0]}?" if near else "the keys are the flags of `specrace serve --help`"
                if isinstance(value, dict) and model is not None and not near:
                    remedy = f'a name with a dot needs quotes, as in [models."{model}.{key}"]'
                raise self._error(place, f"{key} is no setting{'' if model is None else ' of a model'}; {remedy}")
            elif model is not None and flag.name in self._for_server_alone:
                raise self._error(place, f"{key} is for the whole server; move it above the first table")
            elif flag.name in values:
                raise self._error(place, f"{key} repeats {self._places[model, flag.name][-1]}; keep one")
            else:
                values[flag.name], self._places[model, flag.name] = self._converted(flag, value, place), place
        return values

    def _converted(self, flag: click.Option, value: object, place: Place) -> object:
        if flag.is_flag:
            if not isinstance(value, bool):
                raise self._error(place, f"{place[-1]} must be true or false")
            return value
        if isinstance(value, dict):  # As for template-arg and logit-bias.
            value = [f"{name}={json.dumps(own, default=str)}" for name, own in value.items()]
        items = value if isinstance(value, list) else [value]
        if not all(type(item) in (str, int, float) for item in items) or (len(items) != 1 and not flag.multiple):
            raise self._error(
                place, f"{place[-1]} takes {'texts or numbers' if flag.multiple else 'a text or a number'}"
            )
        words = list(map(str, items))
        if flag.metavar == "FOLDER":
            words = [str(Path(self.path).parent / os.path.expanduser(word)) for word in words]  # noqa: PTH111
        elif flag.metavar == "FILE" or flag.name in _MAY_BE_PATHS:
            words = list(map(self.beside, words))
        try:
            return flag.process_value(self._context, words if flag.multiple else words[0])
        except click.BadParameter as error:
            raise self._error(place, f"in {place[-1]}, {error.message.removesuffix('.')}") from None
        except SpecraceError as error:
            raise self._error(place, str(error).removeprefix("--")) from None

    def _error(self, place: Place, message: str) -> SpecraceError:
        return SpecraceError(f"line {self._line_of(place)} of {self.path}: {message}")

    def _line_of(self, place: Place) -> int:
        """tomllib keeps no positions, so this finds the longest start of the file that lacks the key."""
        lines, num_before = self._text.split("\n"), 0
        for count in range(1, len(lines) + 1):
            with suppress(tomllib.TOMLDecodeError):
                found: Any = tomllib.loads("\n".join(lines[:count]))
                for key in place:
                    found = found.get(key) if isinstance(found, dict) else None
                if found is not None:
                    break
                num_before = count
        return num_before + 1
