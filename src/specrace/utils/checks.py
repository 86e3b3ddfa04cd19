"""Checks of the values that users pass. Each returns the value as a plain Python type, or raises InvalidValueError."""

import math
import numbers
import reprlib
from collections.abc import Collection

from specrace.errors import InvalidValueError


def invalid_value(name: str, value: object, expected: str) -> InvalidValueError:
    try:
        shown = reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        shown = "far too large"
    return InvalidValueError.of(name, f"is {shown}; it must be {expected}")


def check_int(name: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number and (most is None or number <= most):
            return number
    raise invalid_value(name, value, f"a whole number from {least} " + ("up" if most is None else f"to {most}"))


def check_float(name: str, value: object, least: float, most: float = math.inf, *, above: bool = False) -> float:
    """Accept a finite number from `least` to `most`. With `above`, `least` itself is refused."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            number = float(value)
        except OverflowError:
            number = math.inf
        if math.isfinite(number) and (least < number if above else least <= number) and number <= most:
            return number
    lower = f"above {least:g}" if above else f"at least {least:g}"
    upper = "" if most == math.inf else f" and at most {most:g}"
    raise invalid_value(name, value, f"a finite number, {lower}{upper}")


def check_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise invalid_value(name, value, "True or False")
    return value


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    raise invalid_value(name, value, "one of " + ", ".join(choices))
