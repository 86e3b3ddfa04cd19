"""From the bytes of a request to a checked body, or to an error that names the first fault."""

import json
import re
from typing import TypeVar

import numpy as np

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import ApiError
from specrace.errors import InvalidValueError, UnsupportedFieldError
from specrace.utils.checks import JsonObject, checked

_Kind = TypeVar("_Kind", bound=JsonObject)
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")], _DEPTH_STEPS[list(b"]}")] = 1, -1
# A quote within a string is escaped, so the pattern matches only whole fields.
_ATTACHMENT = re.compile(
    r'("(?:data|url|image_url|audio_url|file_data|result)": ?")(?:data:[^",\\]{0,100},)?[A-Za-z0-9+/=]{1024,}+"'
)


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
    try:
        body: _Kind = checked(kind, data)
    except InvalidValueError as error:
        field = error.name if error.name in data else re.split(r"[.\[']", error.name)[0]
        code = "unsupported_parameter" if isinstance(error, UnsupportedFieldError) else None
        raise ApiError(400, str(error), param=None if field == "the body" else field, code=code) from None
    return body
