"""From a body's bytes to JSON values.

Python's parser holds the interpreter's lock until it is done, so a thread alone would not keep the event loop free.
The brackets are counted first, which bounds the parser's time and memory.
"""

import json

import numpy as np

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.errors import ApiError

_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")], _DEPTH_STEPS[list(b"]}")] = 1, -1


def parse_json(body: bytes) -> object:
    try:
        text = body.decode(json.detect_encoding(body))
        _check_brackets(text.encode())
        return json.loads(text)
    except UnicodeDecodeError as error:
        raise ApiError(400, f"the body is not JSON ({error.reason} at byte {error.start}); send UTF-8") from None
    except json.JSONDecodeError as error:
        raise ApiError(400, f"the body is not JSON ({error.msg} at character {error.pos})") from None
    except ValueError:  # Python refuses to convert an integer of thousands of digits
        raise ApiError(400, "the body has a number with too many digits") from None


def _check_brackets(utf8: bytes) -> None:
    codes = np.frombuffer(utf8.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_quoted = np.logical_xor.accumulate(codes == ord('"'))
    steps = _DEPTH_STEPS[codes] * ~is_quoted
    if np.cumsum(steps, dtype=np.int32).max(initial=0) > limits.NESTING:
        raise ApiError(400, f"the body is nested deeper than {limits.NESTING} levels; flatten it")
    if np.count_nonzero(steps == 1) > limits.CONTAINERS:
        raise ApiError(400, f"the body has more than {limits.CONTAINERS} arrays and objects; send less")
