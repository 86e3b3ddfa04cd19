"""A reply as a series of blocks, each of them reasoning, text or one tool call.

The Responses API calls them output items, and Anthropic's calls them content blocks. Both announce a block, send its
pieces and close it. A whole response is made by the same code, with the events thrown away.
"""

import io
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.preparation import PreparedRequest
from specrace.entrypoints.server.replies import Framing, Json, Replies, server_sent_event
from specrace.entrypoints.server.traces import trace_of
from specrace.outputs import Chunk, Completion
from specrace.tokenizer import Tokenizer

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: BlockKind
    index: int
    function: str = ""  # A call names this function, and its text is the arguments.
    buffer: io.StringIO = field(default_factory=io.StringIO)

    @property
    def text(self) -> str:
        return self.buffer.getvalue()


class NamedEvents(Framing):
    """The framing of a dialect whose events have names, and whose streams need no mark at the end."""

    def encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(server_sent_event(event, is_named=True) for event in events)

    def ending(self, error: ApiError | None) -> bytes:
        return b"" if error is None else self.encode(self._failure_events(error))

    def _failure_events(self, error: ApiError) -> list[Json]:
        return [self.error_body(error)]


class BlockReplies(Replies):
    framing: NamedEvents

    def __init__(self, prepared: PreparedRequest, tokenizer: Tokenizer, framing: NamedEvents) -> None:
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

    def _trace_field(self) -> Json:
        return {"trace": trace_of(self._request, self._chunks, 0, self._tokenizer)} if self.body.trace else {}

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
