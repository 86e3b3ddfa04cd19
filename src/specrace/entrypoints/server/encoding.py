"""JSON for responses.

It is ASCII, since a client's lone surrogate may come back in an error, and some clients break lines at U+2028.
"""

import io
import json
from typing import Any

_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def encoded(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def encoded_in_steps(value: Any) -> bytes:
    """The same bytes, for what may run to megabytes. This is slower, but lets other threads run meanwhile."""
    buffer = io.BytesIO()
    buffer.writelines(piece.encode() for piece in _ENCODER.iterencode(value))
    return buffer.getvalue()
