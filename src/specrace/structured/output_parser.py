"""Splits the text of a reply into reasoning, content and tool calls while it arrives."""

import re
from collections.abc import Callable
from typing import NamedTuple

from specrace.outputs import ToolCall
from specrace.structured.answer_stops import AnswerStops
from specrace.structured.cursor import Cursor, Incomplete, Mismatch, find_first
from specrace.structured.output_spec import OutputSpec


class Parts(NamedTuple):
    """The parts of a piece of a reply."""

    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class OutputParser:
    """A state machine that splits a reply into its parts.

    Each state takes from the buffer only what no later text could change, so the parts do not depend on where the
    pieces were cut. White space next to a thought or a call is layout, and belongs to no part. So is that before a stop
    string, in a reply with a thought.
    """

    def __init__(self, spec: OutputSpec, stops: AnswerStops | None = None) -> None:
        """Once `stops` has stopped, the parser must get no more text."""
        self.has_thought = spec.thinking is not None and spec.thinking.has_begun
        self._spec = spec
        self._stops = stops or AnswerStops()
        self._is_lenient = not spec.needs_grammar
        self._possible_call = re.compile(f"[{re.escape(spec.convention.first_chars)}]")
        self._tags_in_answer: tuple[str, ...] = ()
        if spec.thinking is not None and self._is_lenient:
            reopening = (spec.thinking.opening,) if spec.thinking.channel else ()
            self._tags_in_answer = (*reopening, *spec.thinking.stray_tags)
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

    @property
    def is_in_thought(self) -> bool:
        return self._state == self._thought

    @property
    def num_chars_held(self) -> int:
        """This many of the last characters are in no part yet or, after a stop, were cut off."""
        return len(self._buffer)

    def push(self, text: str, *, is_last: bool = False) -> Parts:
        """Return the parts that this piece makes certain. After the last piece, nothing is held back."""
        self._buffer += text
        self._stops.receive(text)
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
            self.has_thought = cursor.accept(self._spec.thinking.opening)
        except Incomplete:
            return False
        self._state = self._answer
        return not self.has_thought or self._skip(cursor.position, then=self._thought)

    def _thought(self) -> bool:
        assert self._spec.thinking is not None
        tag = self._spec.thinking.end
        end, _ = find_first(self._buffer, [tag], is_last=self._is_last)
        start, calls, calls_end = self._find_calls(self._read_last_calls, end) if self._is_lenient else (end, None, 0)
        has_ended = self._buffer.startswith(tag, start) and start == end
        reasoning = self._take_text(start, is_final=self._is_last and start == len(self._buffer))
        self._new = self._new._replace(reasoning=self._new.reasoning + reasoning)
        if calls is not None:
            return self._add_calls(calls, calls_end - len(reasoning))
        return has_ended and self._skip(end + len(tag) - len(reasoning), then=self._answer)

    def _answer(self) -> bool:
        end, tag = find_first(self._buffer, self._tags_in_answer, is_last=self._is_last)
        start, calls, calls_end = self._find_calls(self._read_calls, end)
        may_go_on = calls is None and (tag is None or start < end) and not self._is_last
        limit = self._stops.end_of_answer(self._buffer, start, may_go_on=may_go_on)
        has_stopped, trims_at_stop = self._stops.has_stopped, self.has_thought and bool(self._stops.strings)
        if has_stopped:
            is_final = not trims_at_stop
        elif self._spec.functions:
            is_final = self._is_last and calls is None and tag is None
        else:
            is_final = not (trims_at_stop and may_go_on)
        content = self._take_text(limit, is_final=is_final)
        self._new = self._new._replace(content=self._new.content + content)
        if has_stopped:
            self._buffer = self._buffer[limit - len(content) :]
            return False
        if calls is not None:
            return self._add_calls(calls, calls_end - len(content))
        if tag is None or start < end:
            return False
        assert self._spec.thinking is not None
        is_opening = tag == self._spec.thinking.opening
        self.has_thought |= is_opening
        return self._skip(end + len(tag) - len(content), then=self._thought if is_opening else self._answer)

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
