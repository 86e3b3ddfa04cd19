"""From the bytes of a request to a checked body, or to an error that names the first fault."""

import difflib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import ApiError

_Kind = TypeVar("_Kind", bound="Strict")
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")], _DEPTH_STEPS[list(b"]}")] = 1, -1
# A quote within a string is escaped, so the pattern matches only whole fields.
_ATTACHMENT = re.compile(
    r'("(?:data|url|image_url|audio_url|file_data|result)": ?")(?:data:[^",\\]{0,100},)?[A-Za-z0-9+/=]{1024,}+"'
)


def _document_ignored_fields(schema: dict[str, Any], kind: Any) -> None:
    note = {"description": "Accepted, with no effect."}
    schema["properties"] |= dict.fromkeys(kind.hints, note)
    schema["properties"] |= {name: note | {"enum": neutral} for name, neutral in kind.neutral_values.items()}


class Strict(BaseModel):
    """An object whose unknown fields are refused. A body may also list fields that are accepted and have no effect."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, json_schema_extra=_document_ignored_fields
    )
    hints: ClassVar[Sequence[str]] = ()  # These may have any value.
    neutral_values: ClassVar[Mapping[str, list[Any]]] = {}  # These may have only the listed values.
    remedies: ClassVar[Mapping[str, str]] = {}  # For these unsupported fields there is better advice than "drop it".

    @model_validator(mode="before")
    @classmethod
    def _without_nulls_or_hints(cls, data: object) -> object:
        """Clients write null for a field that is not set."""
        if not isinstance(data, dict):
            return data
        if len(data) > limits.FIELDS:
            raise PydanticCustomError("too_long", "it has more than {most} fields", {"most": limits.FIELDS})
        ignored = {*cls.hints, *cls.neutral_values}
        return {name: value for name, value in data.items() if value is not None and name not in ignored}


def parse_json(body: bytes) -> object:
    """Count the brackets first, which bounds the time and memory of parsing.

    Python's parser holds the interpreter's lock until it is done, so a thread alone would not keep the event loop free.
    """
    try:
        text = body.decode(json.detect_encoding(body))
        if len(body) > limits.BODY_BYTES:
            text = _without_attachments(text)
        _check_brackets(text.encode())
        return json.loads(text)
    except UnicodeDecodeError as error:
        raise ApiError(400, f"the body is not JSON ({error.reason} at byte {error.start}); send UTF-8") from None
    except json.JSONDecodeError as error:
        raise ApiError(400, f"the body is not JSON ({error.msg} at character {error.pos})") from None
    except ValueError:  # Python refuses to convert an integer of thousands of digits.
        raise ApiError(400, "the body has a number with too many digits") from None


def _without_attachments(text: str) -> str:
    """Agents resend every picture of a session. The model sees none, so they do not count against the body's limit."""
    rest = _ATTACHMENT.sub(r'\1(base64 data, left out)"', text)
    if len(rest) > limits.BODY_BYTES or len(rest.encode()) > limits.BODY_BYTES:
        raise ApiError(413, f"the body is larger than {limits.BODY_BYTES} bytes without its attachments; send less")
    return rest


def _check_brackets(utf8: bytes) -> None:
    codes = np.frombuffer(utf8.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_quoted = np.logical_xor.accumulate(codes == ord('"'))
    steps = _DEPTH_STEPS[codes] * ~is_quoted
    if np.cumsum(steps, dtype=np.int32).max(initial=0) > limits.NESTING:
        raise ApiError(400, f"the body is nested deeper than {limits.NESTING} levels; flatten it")
    if np.count_nonzero(steps == 1) > limits.CONTAINERS:
        raise ApiError(400, f"the body has more than {limits.CONTAINERS} arrays and objects; send less")


def parse_body(kind: type[_Kind], data: object) -> _Kind:
    """Check parsed JSON against a kind of body. Raise an ApiError that names the first fault."""
    if not isinstance(data, dict):
        raise ApiError(400, "the body is not a JSON object; send one with the request's fields")
    for ignored, neutral in kind.neutral_values.items():
        if data.get(ignored) is not None and data[ignored] not in neutral:
            message = f"{ignored} is not supported with this value; drop it, or set it to {json.dumps(neutral[0])}"
            raise ApiError.unsupported(message, ignored)
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        faults = error.errors(include_input=False, include_url=False)
    # A misspelt field also leaves the right one missing, so it is reported first.
    if unknown := next((fault for fault in faults if fault["type"] == "extra_forbidden"), None):
        raise _unknown_field(kind, [str(part)[:100] for part in unknown["loc"]])
    # A field that takes several types fails once for each. The useful message is that for the value's own type.
    own = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
    fault = next((fault for fault in own if not fault["type"].endswith("_type")), own[0])
    name = str(fault["loc"][0])[:100] if fault["loc"] else None
    raise ApiError(400, f"{name or 'the body'} is not valid: {fault['msg']}", param=name)


def _unknown_field(kind: type[Strict], path: list[str]) -> ApiError:
    known = [*kind.model_fields, *kind.hints, *kind.neutral_values]
    if len(path) > 1:
        outer = kind.model_fields[path[0]].annotation
        known = [name for option in (outer, *get_args(outer)) for name in getattr(option, "model_fields", ())]
    matches = difflib.get_close_matches(path[-1].lower(), known, n=1, cutoff=0.75)
    field = path[0] if len(path) == 1 else f"{path[0]}.{path[-1]}"
    remedy = kind.remedies.get(field, f"did you mean {matches[0]}?" if matches else "drop it")
    return ApiError.unsupported(f"{field} is not supported; {remedy}", path[0])
