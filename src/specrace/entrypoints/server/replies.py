"""What a dialect must provide to answer a request, and the server-sent events that most dialects use.

Responses and Messages both give a reply as a series of blocks, each of them reasoning, text or one tool call. The first
calls them output items, and the second content blocks. Both announce a block, send its pieces and close it. A whole
response is made by the same code, with the events thrown away.
"""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from specrace.entrypoints.server.api_errors import JSON_ENCODER, ApiError
from specrace.entrypoints.server.preparation import PreparedRequest
from specrace.entrypoints.server.protocol import Body, Json
from specrace.entrypoints.server.traces import trace_of
from specrace.outputs import Chunk, Completion, Logprob
from specrace.tokenizer import Tokenizer

BlockKind = Literal["reasoning", "text", "call"]
_LEAST_LOGPROB = -9999.0  # OpenAI writes this for minus infinity, which JSON lacks.


@dataclass
class Framing:
    """Writes a dialect's events and errors. A framing holds none of the reply, so a slow reader may keep it."""

    content_type: ClassVar[str] = "text/event-stream"
    event_end: ClassVar[bytes] = b"\n\n"  # These bytes end each event, and occur nowhere else.

    end_mark: bytes = b""  # Every stream ends with these bytes, even one that failed.

    def encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(map(server_sent_event, events))

    def error_body(self, error: ApiError) -> Json:
        return error.body

    def keep_alive(self) -> bytes:
        """Return an event that tells a client to go on waiting, if the dialect has one."""
        return b""

    def failure(self, error: ApiError) -> bytes:
        """Return the events that report an error within a stream."""
        return self.encode([self.error_body(error)])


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

    def _records(self, chunks: Sequence[Chunk]) -> Json:
        """Return the trace and the receipt of a response with one reply, as far as they were asked for."""
        (request,) = self._prepared.requests
        trace = {"trace": trace_of(request, chunks, 0, self._tokenizer)} if self.body.trace else {}
        return trace | receipt_field(chunks[-1].completion)

    def _logprob_entry(self, logprob: Logprob) -> Json:
        data = self._tokenizer.vocabulary.token_bytes(logprob.token_id) or logprob.text.encode()
        return {"token": logprob.text, "logprob": finite(logprob), "bytes": list(data)}


@dataclass
class Block:
    kind: BlockKind
    index: int
    function: str = ""  # A call names this function, and its text is the arguments.
    buffer: io.StringIO = field(default_factory=io.StringIO)

    @property
    def text(self) -> str:
        return self.buffer.getvalue()


class BlockReplies(Replies):
    def __init__(self, prepared: PreparedRequest, tokenizer: Tokenizer, framing: Framing) -> None:
        super().__init__(prepared, tokenizer, framing)
        (self._request,) = prepared.requests
        self._chunks: list[Chunk] = []
        self._blocks: list[Block] = []

    def whole(self, chunks_by_choice: Sequence[Sequence[Chunk]]) -> Json:
        list(self._take(chunks_by_choice[0]))
        return self._finish()

    def events(self, index: int, chunks: Sequence[Chunk], *, is_first: bool) -> bytes:
        return self.framing.encode(self._take(chunks))

    def closing_events(self) -> bytes:
        return self.framing.encode(self._last_events(self._finish()))

    @property
    def _completion(self) -> Completion:
        completion = self._chunks[-1].completion
        assert completion is not None
        return completion

    def _take(self, chunks: Sequence[Chunk]) -> Iterator[Json]:
        self._chunks += chunks
        for chunk in chunks:
            if chunk.reasoning:
                yield from self._add("reasoning", chunk.reasoning)
            if chunk.content:
                yield from self._add("text", chunk.content)
            for call in chunk.tool_calls:
                yield from self._add("call", call.arguments, call.name)
        if (completion := chunks[-1].completion) is not None:
            if not self._blocks:  # Clients look for the text in the first block, even if it is empty.
                yield from self._add("text", "")
            yield from self._close(self._blocks[-1], is_cut_off=completion.finish_reason == "length")

    def _add(self, kind: BlockKind, text: str, function: str = "") -> Iterator[Json]:
        blocks = self._blocks
        if not blocks or blocks[-1].kind != kind or kind == "call":
            if blocks:
                yield from self._close(blocks[-1], is_cut_off=False)
            blocks.append(Block(kind, len(blocks), function))
            yield from self._open(blocks[-1])
        blocks[-1].buffer.write(text)
        yield from self._delta(blocks[-1], text)

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]:
        """Yield the events that announce a block, which has no text yet."""

    @abstractmethod
    def _delta(self, block: Block, text: str) -> Iterator[Json]:
        """Yield any event for a piece of the block's text."""

    @abstractmethod
    def _close(self, block: Block, *, is_cut_off: bool) -> Iterator[Json]:
        """Yield the events that end a block."""

    @abstractmethod
    def _finish(self) -> Json:
        """Return the whole response. This is called once, after the last block has been closed."""

    @abstractmethod
    def _last_events(self, response: Json) -> list[Json]:
        """Return the events that end the stream of this response."""


class Translation(NamedTuple):
    """A request in the server's own form, with the means to answer it in its dialect."""

    body: Body
    make_replies: Callable[[PreparedRequest, str, Tokenizer], Replies]  # The string is the model's name.
    field_names: Mapping[str, str] = {}  # The dialect's name for each field that it calls otherwise.
    strict_by_default: bool = False  # OpenAI's APIs give a schema a best effort unless it says `strict`.


def finite(logprob: Logprob) -> float:
    return max(logprob.logprob, _LEAST_LOGPROB)


def receipt_field(completion: Completion | None) -> Json:
    return {"receipt": completion.receipt} if completion and completion.receipt else {}


def encode_large(value: Json) -> bytes:
    """Encode JSON that may run to megabytes. This is slower than one call, but lets other threads run meanwhile."""
    buffer = io.BytesIO()
    buffer.writelines(piece.encode() for piece in JSON_ENCODER.iterencode(value))
    return buffer.getvalue()


def server_sent_event(value: Json, *, is_large: bool = False) -> bytes:
    """An event that has a `type`, as those of Responses and Messages do, is named after it on a line of its own."""
    name = f"event: {value['type']}\n".encode() if "type" in value else b""
    return name + b"data: " + (encode_large(value) if is_large else JSON_ENCODER.encode(value).encode()) + b"\n\n"
