"""What a dialect must provide to answer a request, and the server-sent events that all dialects use."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from specrace.entrypoints.server.api_errors import JSON_ENCODER, ApiError
from specrace.entrypoints.server.preparation import PreparedRequest
from specrace.entrypoints.server.protocol import Body
from specrace.outputs import Chunk
from specrace.tokenizer import Tokenizer

Json = dict[str, Any]


class Framing:
    """Writes what surrounds a reply, here as for a chat. It holds none of the reply, so a slow reader may keep it."""

    def error_body(self, error: ApiError) -> Json:
        return error.body

    def keep_alive(self) -> bytes:
        """Return an event that tells a client to go on waiting, if the dialect has one."""
        return b""

    def ending(self, error: ApiError | None) -> bytes:
        """Return the last bytes of a stream, with the error if it failed."""
        return (server_sent_event(error.body) if error else b"") + b"data: [DONE]\n\n"


class Replies(ABC):
    """Formats the response to one HTTP request. Each choice's chunks must be passed once, and in order."""

    def __init__(self, prepared: PreparedRequest, tokenizer: Tokenizer, framing: Framing) -> None:
        self.body = prepared.body
        self.framing = framing
        self._prepared = prepared
        self._tokenizer = tokenizer

    @abstractmethod
    def whole(self, chunks_by_choice: Sequence[Sequence[Chunk]]) -> Json:
        """Return the response to a body without `stream`, given all the chunks of each choice."""

    def opening_events(self) -> bytes:
        """Return the events that are sent before the prompt has been read."""
        return b""

    @abstractmethod
    def events(self, index: int, chunks: Sequence[Chunk], *, is_first: bool) -> bytes:
        """Return the events for the next chunks of one choice."""

    @abstractmethod
    def closing_events(self) -> bytes:
        """Return the events that follow when all choices have ended."""


class Translation(NamedTuple):
    """A request in the server's own form, with the means to answer it in its dialect."""

    body: Body
    make_replies: Callable[[PreparedRequest, str, Tokenizer], Replies]  # The string is the model's name.
    field_names: Mapping[str, str] = {}  # This has the dialect's name for each field that it calls otherwise.
    strict_by_default: bool = False  # OpenAI's APIs give a schema a best effort unless it says `strict`.


def encode_large(value: Json) -> bytes:
    """Encode JSON that may run to megabytes. This is slower than one call, but lets other threads run meanwhile."""
    buffer = io.BytesIO()
    buffer.writelines(piece.encode() for piece in JSON_ENCODER.iterencode(value))
    return buffer.getvalue()


def server_sent_event(value: Json, *, is_named: bool = False, is_large: bool = False) -> bytes:
    """A named event also has its `type` on a line of its own."""
    name = f"event: {value['type']}\n".encode() if is_named else b""
    return name + b"data: " + (encode_large(value) if is_large else JSON_ENCODER.encode(value).encode()) + b"\n\n"
