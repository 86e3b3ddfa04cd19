"""One spelling for each value of a row, whichever tool wrote it.

Converters from CSV write "0.7" and "TRUE". pandas writes 64.0 for 64, and null or NaN for a gap. A value that has no
single meaning is left as it is, and SamplingParams then refuses it.
"""

import math
import re
import types
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from specrace.sampling.params import SamplingParams

_WHOLE_NUMBER = re.compile(r"\s*([+-]?\d{1,30})(\.0)?\s*")  # not 1.000, which is a thousand in much of the world
_FLAGS: dict[object, bool] = {"true": True, "false": False, "1": True, "0": False, 1: True, 0: False}


def tidied(row: Mapping[str, Any]) -> dict[str, Any]:
    """Without its gaps, and with its fields in order."""
    return {name: _TIDIERS.get(name, _as_is)(row[name]) for name in sorted(row) if not _is_gap(name, row[name])}


def _is_gap(name: str, value: object) -> bool:
    is_empty_cell = value == "" and name != "prompt"
    return value is None or is_empty_cell or (isinstance(value, float) and math.isnan(value))


def _as_is(value: object) -> object:
    return value


def _without_point(value: object) -> object:
    is_exact = isinstance(value, float) and value.is_integer() and abs(value) < 2**53  # or digits may have been lost
    return int(typing.cast(float, value)) if is_exact else value


def _whole(value: object) -> object:
    match = _WHOLE_NUMBER.fullmatch(value) if isinstance(value, str) else None
    return int(match[1]) if match else _without_point(value)


def _real(value: object) -> object:
    if isinstance(value, str | int) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return float(value)
    return value


def _flag(value: object) -> object:
    if isinstance(value, str):
        return _FLAGS.get(value.strip().lower(), value)
    return _FLAGS.get(value, value) if isinstance(value, int | float) else value


def _token_ids(value: object) -> object:
    return [_whole(token) for token in value] if isinstance(value, list) else value


def _bias(value: object) -> object:
    return {_whole(token): _real(value[token]) for token in sorted(value)} if isinstance(value, dict) else value


def _messages(value: object) -> object:
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        return value
    # A template would write a padded role into the prompt as it is.
    return [{key: _unpadded(each[key]) if key == "role" else each[key] for key in sorted(each)} for each in value]


def _body(value: object) -> object:
    """Only the order of its fields is tidied. Their values are checked as the server checks them."""
    if not isinstance(value, dict):
        return value
    return {name: _messages(value[name]) if name == "messages" else value[name] for name in sorted(value)}


def _unpadded(value: object) -> object:
    return value.strip() if isinstance(value, str) else value


def _tidier_for(annotation: object) -> Callable[[object], object]:
    kinds = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)
    kind, *others = (kind for kind in kinds if kind is not types.NoneType)
    by_kind: dict[object, Callable[[object], object]] = {int: _whole, float: _real, bool: _flag}
    return _as_is if others else by_kind.get(kind, _as_is)


_TIDIERS = {name: _tidier_for(annotation) for name, annotation in typing.get_type_hints(SamplingParams).items()} | {
    "id": _without_point,  # "007" stays as it is
    "custom_id": _without_point,
    "messages": _messages,
    "body": _body,
    "logit_bias": _bias,
    "stop_token_ids": _token_ids,
}
