"""Turns one request's tokens into its text, and splits that into reasoning, content and tool calls while it arrives."""

import re
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from specrace.outputs import ToolCall
from specrace.structured.cursor import Cursor, Incomplete, Mismatch
from specrace.structured.output_spec import OutputSpec
from specrace.tokenizer import TextStream
from specrace.tokenizer.stream import start_of_partial_match


class Parts(NamedTuple):
    """The parts of a piece of a reply."""

    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class OutputProcessor:
    """Each token goes through the text stream and then, if the reply can have parts, through the parser."""

    def __init__(self, stream: TextStream, spec: OutputSpec) -> None:
        self._stream = stream
        self._parser = OutputParser(spec) if spec.functions or spec.thinking else None
        self._markers = {token: marker for marker, token in spec.marker_ids.items()}
        self._pending: deque[tuple[int, str]] = deque()  # These markers await the parser, at these text offsets.
        self._num_chars = 0
        self._pieces: list[str] = []  # This and the next have an entry for each token.
        self._parts: list[Parts] = []

    @property
    def met_stop_string(self) -> bool:
        return self._stream.stopped

    @property
    def is_complete(self) -> bool:
        return self._parser is not None and self._parser.is_complete

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def content(self) -> str:
        return "".join(parts.content for parts in self._parts)

    @property
    def reasoning(self) -> str | None:
        has_thought = self._parser is not None and self._parser.has_thought
        return "".join(parts.reasoning for parts in self._parts) if has_thought else None

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [call for parts in self._parts for call in parts.tool_calls]

    def push(self, token: int | None) -> None:
        """Add the next token. None stands for a stop token, which has no text."""
        self._pieces.append("")
        self._parts.append(Parts())
        if token in self._markers:
            self._pending.append((self._num_chars + self._stream.num_chars_held, self._markers[token]))
        if token is not None:
            self._parse(self._stream.push(token), is_last=False)

    def finish(self) -> None:
        """End the reply. Text that was held back counts as the last token's."""
        self._parse(self._stream.flush(), is_last=True)

    def latest(self) -> tuple[str, Parts]:
        """Return the text and the parts that became certain with the last token."""
        return self._pieces[-1], self._parts[-1]

    def _parse(self, text: str, *, is_last: bool) -> None:
        new = Parts(text) if self._parser is None else self._parser.push(self._with_markers(text), is_last=is_last)
        old = self._parts[-1]
        self._parts[-1] = Parts(
            old.content + new.content, old.reasoning + new.reasoning, old.tool_calls + new.tool_calls
        )
        self._pieces[-1] += text
        self._num_chars += len(text)

    def _with_markers(self, text: str) -> str:
        """Insert the markers that are special tokens, which the text leaves out, for the parser to see.

        The text may lag behind them while a stop string is in doubt.
        """
        marked, start = "", 0
        last_place = len(text) - self._stream.may_be_at_stop  # A marker after the text may belong to a stop string.
        while self._pending and (end := self._pending[0][0] - self._num_chars) <= last_place:
            marked += text[start:end] + self._pending.popleft()[1]
            start = end
        return marked + text[start:]


class OutputParser:
    """A state machine that splits a reply into its parts.

    Each state takes from the buffer only what no later text could change, so the parts do not depend on where the
    pieces were cut. White space next to a thought or a call is layout, and belongs to no part.
    """

    def __init__(self, spec: OutputSpec) -> None:
        self.has_thought = spec.thinking is not None and spec.thinking.has_begun
        self._spec = spec
        self._is_lenient = not spec.needs_grammar
        self._possible_call = re.compile(f"[{re.escape(spec.convention.first_chars)}]")
        self._buffer = ""
        self._is_last = False
        self._is_after_layout = self.has_thought and not spec.has_prefill
        self._starts_line = self._starts_answer = True
        self._has_called = False
        self._new = Parts()
        self._may_decide: Callable[[str], bool] | None = None  # This is set while a possible call is in doubt.
        # Each state is a method, which returns True if it has moved to another state that should run at once.
        self._state: Callable[[], bool] = self._answer
        if spec.thinking is not None:
            self._state = self._thought if self.has_thought else self._opening

    @property
    def is_complete(self) -> bool:
        """This is True once the reply has made the only call that it may."""
        return self._has_called and self._spec.one_call

    def push(self, text: str, *, is_last: bool = False) -> Parts:
        """Return the parts that this piece makes certain. After the last piece, nothing is held back."""
        self._buffer += text
        if self._may_decide is not None and not is_last and not self._may_decide(text):
            return Parts()
        self._is_last, self._new, self._may_decide = is_last, Parts(), None
        while True:
            if self._is_after_layout:
                self._buffer = self._buffer.lstrip()
                self._is_after_layout = not self._buffer
            if not self._state():
                return self._new

    def _opening(self) -> bool:
        assert self._spec.thinking is not None
        cursor = self._cursor(0)
        try:
            self.has_thought = cursor.accept(self._spec.thinking.start)
        except Incomplete:
            return False
        self._state = self._answer
        return not self.has_thought or self._skip(cursor.position, then=self._thought)

    def _thought(self) -> bool:
        assert self._spec.thinking is not None
        tag = self._spec.thinking.end
        end = self._buffer.find(tag)
        if end < 0:
            end = len(self._buffer) if self._is_last else start_of_partial_match(self._buffer, tag)
        start, calls, calls_end = self._find_calls(self._read_last_calls, end) if self._is_lenient else (end, None, 0)
        has_ended = self._buffer.startswith(tag, start) and start == end
        reasoning = self._take_text(start, is_final=self._is_last and start == len(self._buffer))
        self._new = self._new._replace(reasoning=self._new.reasoning + reasoning)
        if calls is not None:
            return self._add_calls(calls, calls_end - len(reasoning))
        return has_ended and self._skip(end + len(tag) - len(reasoning), then=self._answer)

    def _answer(self) -> bool:
        start, calls, calls_end = self._find_calls(self._read_calls, len(self._buffer))
        is_final = not self._spec.functions or (self._is_last and calls is None)
        content = self._take_text(start, is_final=is_final)
        self._new = self._new._replace(content=self._new.content + content)
        return calls is not None and self._add_calls(calls, calls_end - len(content))

    def _find_calls(
        self, read: Callable[[Cursor], list[ToolCall]], limit: int
    ) -> tuple[int, list[ToolCall] | None, int]:
        """Return the start, the calls and the end of the first calls before `limit`. They are None while in doubt."""
        for match in self._possible_call.finditer(self._buffer, 0, limit) if self._spec.functions else ():
            cursor = self._cursor(match.start())
            try:
                return match.start(), read(cursor), cursor.position
            except Incomplete as incomplete:
                self._may_decide = incomplete.may_decide
                return match.start(), None, 0
            except Mismatch:
                continue
        return limit, None, 0

    def _read_calls(self, cursor: Cursor) -> list[ToolCall]:
        if self._spec.schema is not None and not cursor.starts_answer and not cursor.has_called:
            raise Mismatch  # The reply is JSON in the response format, and this is a part of it.
        return self._spec.convention.read_calls(cursor, self._spec.functions)

    def _read_last_calls(self, cursor: Cursor) -> list[ToolCall]:
        """Calls inside a thought count only if nothing follows them. The model then forgot to end its thought first."""
        assert self._spec.thinking is not None
        calls = self._read_calls(cursor)
        while not cursor.is_at_end():
            if cursor.accept(self._spec.thinking.end):
                if not cursor.is_at_end():
                    raise Mismatch
            else:
                calls += self._read_calls(cursor)
        return calls

    def _cursor(self, position: int) -> Cursor:
        before = self._buffer[:position]
        return Cursor(
            self._buffer,
            position,
            is_last=self._is_last,
            is_lenient=self._is_lenient,
            starts_line=not before.rpartition("\n")[2].strip() and (self._starts_line or "\n" in before),
            starts_answer=self._starts_answer and not before.strip(),
            has_called=self._has_called,
        )

    def _take_text(self, end: int, *, is_final: bool) -> str:
        """Take the text before `end`. White space at its end stays in the buffer unless it is sure not to be layout."""
        text = self._buffer[:end] if is_final else self._buffer[:end].rstrip()
        self._buffer = self._buffer[len(text) :]
        if text:
            self._starts_line = self._starts_answer = False
        return text

    def _add_calls(self, calls: list[ToolCall], end: int) -> bool:
        if self._spec.one_call:
            calls = [] if self._has_called else calls[:1]
        self._new = self._new._replace(tool_calls=(*self._new.tool_calls, *calls))
        self._has_called = True
        return self._skip(end, then=self._answer)

    def _skip(self, num_chars: int, *, then: Callable[[], bool]) -> bool:
        self._buffer = self._buffer[num_chars:]
        self._state, self._is_after_layout = then, True
        self._starts_line, self._starts_answer = True, not self._has_called
        return True
