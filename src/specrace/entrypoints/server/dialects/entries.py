"""Reads the messages, parts and tools within a body. Clients add notes of their own to these, which are passed over."""

import reprlib
from typing import Any, NamedTuple, TypeVar

from specrace.entrypoints.server.api_errors import ApiError

_Value = TypeVar("_Value")
_JSON_TYPES = {str: "a string", bool: "true or false", dict: "an object", list: "a list"}


class Entry(NamedTuple):
    """A JSON object, with the path that errors call it by."""

    fields: dict[str, Any]
    path: str

    def get(self, name: str, kind: type[_Value], default: _Value | None = None) -> _Value:
        """Return a field, which is required unless there is a default."""
        value = default if self.fields.get(name) is None else self.fields[name]
        if not isinstance(value, kind):
            raise _invalid(f"{self.path}.{name}", _JSON_TYPES[kind])
        return value

    def kind(self, default: str | None = None) -> str:
        return self.get("type", str, default)

    def role(self, *allowed: str) -> str:
        if (role := self.get("role", str)) not in allowed:
            raise _invalid(f"{self.path}.role", f"one of {', '.join(allowed)}")
        return role

    def parts(self, name: str) -> list["Entry"]:
        """Return the parts of a field that may also be absent, or a plain string."""
        return entries(self.fields.get(name), f"{self.path}.{name}")

    def child(self, name: str) -> "Entry":
        """Return an object within this one. An absent one is empty."""
        return Entry(self.get(name, dict, {}), f"{self.path}.{name}")

    def subset(self, *names: str) -> dict[str, Any]:
        """Return those of the fields that are set, for later code to check."""
        return {name: self.fields[name] for name in names if self.fields.get(name) is not None}

    def refusal(self, reason: str) -> ApiError:
        """Return the error for an entry of a type that the server cannot honour."""
        message = f"{self.path} is of type {reprlib.repr(self.kind())}, which is not supported; {reason}"
        return ApiError.unsupported(message, self.path)


def entries(value: object, path: str) -> list[Entry]:
    """Return the objects of a list. A string stands for one part of type text."""
    if isinstance(value, str):
        return [Entry({"type": "text", "text": value}, path)]
    if value is not None and not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise _invalid(path, "a string or a list of objects")
    return [Entry(item, f"{path}[{index}]") for index, item in enumerate(value or [])]


def _invalid(path: str, expected: str) -> ApiError:
    return ApiError(400, f"{path} is not valid: it must be {expected}", param=path)
