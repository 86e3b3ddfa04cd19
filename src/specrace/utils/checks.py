"""Checks of what users pass. An annotation says what is allowed, pydantic checks it, and `checked` words the error.

The checks are strict, so neither "1" nor True is a number. pydantic describes every faulty entry of a collection, which
can take seconds, so a collection from a client has its size checked first or stops at its first fault.
"""

import dataclasses
import difflib
import functools
import json
import math
import numbers
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, TypeAdapter, ValidationError, model_validator
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, core_schema

from specrace.errors import InvalidValueError, UnsupportedFieldError

FAIL_FAST = Field(fail_fast=True)  # An annotation that stops a list's check at its first fault.
_MAX_FIELDS = 256
_PLAINER_DEMANDS = {"bool_type": "be true or false", "int_type": "be a whole number", "tuple_type": "be a list"}
_PLAINER_DEMANDS |= dict.fromkeys(["dict_type", "model_type"], "be an object (a dict)")
_PLAINER_DEMANDS["string_unicode"] = "be valid Unicode text, without a lone surrogate"


class MustBe(NamedTuple):
    """An annotation that reports any fault in the value with this one description."""

    expected: str

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return _described(handler(source), self.expected)


class Whole(NamedTuple):
    """An annotation for an integer from `least` to `most`, which may be NumPy's."""

    least: int
    most: int | None = None

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        number = core_schema.int_schema(ge=self.least, le=self.most, strict=True)
        expected = f"a whole number from {self.least} " + ("up" if self.most is None else f"to {self.most}")
        return _described(core_schema.no_info_before_validator_function(_plain_number, number), expected)


class Real(NamedTuple):
    """An annotation for a finite number from `least` to `most`. With `above`, `least` itself is refused."""

    least: float
    most: float = math.inf
    above: bool = False

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        excluded = self.least if self.above else None
        number = core_schema.float_schema(gt=excluded, ge=self.least, le=self.most, allow_inf_nan=False, strict=True)
        expected = f"a finite number, {'above' if self.above else 'at least'} {self.least:g}"
        expected += "" if self.most == math.inf else f" and at most {self.most:.15g}"
        return _described(core_schema.no_info_before_validator_function(_plain_number, number), expected)


def _document_ignored_fields(schema: dict[str, Any], kind: Any) -> None:
    note = {"description": "Accepted, with no effect."}
    schema["properties"] |= dict.fromkeys(kind.hints, note)
    schema["properties"] |= {name: note | {"enum": neutral} for name, neutral in kind.neutral_values.items()}


class JsonObject(BaseModel, json_schema_extra=_document_ignored_fields):
    """An object from a client. A null means that a field is unset, and an unknown field is refused by default."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    hints: ClassVar[Sequence[str]] = ()  # Fields that may have any value, and have no effect.
    neutral_values: ClassVar[Mapping[str, list[Any]]] = {}  # Fields that have no effect, with the values they may have.
    remedies: ClassVar[Mapping[str, str]] = {}  # Unknown fields that are always refused, with advice for each.

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, data: object) -> object:
        """A misspelt field is refused even where others are allowed, since it would change the reply unnoticed."""
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:
            raise ValueError(f"not have more than {_MAX_FIELDS} fields")
        given, ignored = without_nulls(data), {*cls.hints, *cls.neutral_values}
        for name, neutral in cls.neutral_values.items():
            if given.get(name, neutral[0]) not in neutral:
                raise _unsupported(name, f" with this value; drop it, or set it to {json.dumps(neutral[0])}")
        known = {field.alias or name for name, field in cls.model_fields.items()} | ignored
        for name in (str(name) for name in given if name not in known):
            meant = difflib.get_close_matches(name[:100].lower(), known - given.keys(), n=1, cutoff=0.8)
            remedy = cls.remedies.get(name, f"did you mean {meant[0]}?" if meant else None)
            if remedy or cls.model_config["extra"] == "forbid":
                raise _unsupported(name, f"; {remedy or 'drop it'}")
        return {name: value for name, value in given.items() if name not in ignored}


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def checked(annotation: Any, value: object, name: str = "") -> Any:
    """Return the value as the annotation makes it, or raise an InvalidValueError for its first fault."""
    try:
        return _adapter(annotation).validate_python(value)
    except ValidationError as error:
        faults = [(_path(fault, value), fault) for fault in error.errors(include_url=False)]
    # A value that may have several types fails once for each. The type that got furthest into it was the one meant.
    path = faults[0][0]
    for other, _ in faults:
        path = other if other[: len(path)] == path else path
    alternatives = [fault for other, fault in faults if other == path]
    fault, place = alternatives[0], (name + "".join(path)).removeprefix(".")
    if fault["type"] == "unsupported":
        field = f"{place}.{fault['ctx']['field']}".removeprefix(".")
        raise UnsupportedFieldError.of(field, fault["msg"])
    if fault["type"] == "missing":
        raise InvalidValueError.of(place, "is missing; add it")
    demands = " or ".join(dict.fromkeys(map(_demand, alternatives)))
    raise InvalidValueError.of(place or "the body", f"is {_shown(fault['input'])}; it must {demands}")


def check_fields(instance: Any) -> None:
    """Check the fields of a frozen dataclass against their annotations, and store each as its annotation makes it."""
    for field in dataclasses.fields(instance):
        if (value := getattr(instance, field.name)) is not field.default:
            object.__setattr__(instance, field.name, checked(field.type, value, field.name))


def check_int(name: str, value: object, least: int, most: int | None = None) -> int:
    return int(checked(Whole(least, most), value, name))


def check_float(name: str, value: object, least: float, most: float = math.inf, *, above: bool = False) -> float:
    return float(checked(Real(least, most, above), value, name))


def check_bool(name: str, value: object) -> bool:
    return bool(checked(bool, value, name))


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    return str(checked(Annotated[Literal[*choices], MustBe("one of " + ", ".join(choices))], value, name))


def invalid_value(name: str, value: object, expected: str) -> InvalidValueError:
    """Return the error for a rule that no annotation can state, such as one between two values."""
    return InvalidValueError.of(name, f"is {_shown(value)}; it must be {expected}")


@functools.lru_cache(1024)
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    """Building a validator takes far longer than using it, so each is built once, on its first use."""
    is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    adapter = TypeAdapter[Any](annotation, config=None if is_model else ConfigDict(strict=True))
    adapter.rebuild()  # A model's is deferred, and must be complete before other threads can get it.
    return adapter


def _described(schema: CoreSchema, expected: str) -> CoreSchema:
    return core_schema.custom_error_schema(schema, "described", custom_error_message=f"Input should be {expected}")


def _unsupported(name: str, advice: str) -> PydanticCustomError:
    field = name[:100].encode(errors="replace").decode()  # pydantic's errors cannot hold a lone surrogate.
    return PydanticCustomError("unsupported", f"is not supported{advice}", {"field": field})


def _plain_number(value: object) -> object:
    """Return the value as pydantic can take it, or None if it is no number. NumPy's integers are not Python's."""
    if type(value) in (int, float):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    return int(value) if isinstance(value, numbers.Integral) else value


def _path(fault: ErrorDetails, value: Any) -> list[str]:
    """Return the steps from a value to its fault. pydantic lists the names of types among them, which are left out."""
    steps: list[str] = []
    is_absent = fault["type"] == "missing" or fault["input"] is None
    for number, step in enumerate(fault["loc"], 1):
        if step == "[key]":
            return [*steps[:-1], "'s key"]
        if isinstance(value, Mapping) and (step in value or (is_absent and number == len(fault["loc"]))):
            value = value.get(step)
        elif isinstance(value, list | tuple) and isinstance(step, int):
            value = value[step] if step < len(value) else None
        else:
            continue
        steps.append(f".{step[:100]}" if isinstance(step, str) else f"[{step}]")
    return steps


def _demand(fault: ErrorDetails) -> str:
    """Return the words that follow "it must". A validator of ours raises a ValueError with just those words."""
    words = re.sub(r"^(Value error,|\w+ should) |valid | after validation", "", fault["msg"])
    return _PLAINER_DEMANDS.get(fault["type"], words)


def _shown(value: object) -> str:
    try:
        return reprlib.repr(value)[:200]
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "far too large"
