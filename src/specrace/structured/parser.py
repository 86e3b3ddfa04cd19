"""Splitting a reply into reasoning, content and tool calls while it arrives.

Each state takes from the unread text only what no later text could change, so the parts do not depend on where the
pieces were cut. White space next to a thought or a call is layout, and belongs to no part.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from specrace.outputs import ToolCall
from specrace.structured.cursor import Cursor, Incomplete, Mismatch
from specrace.structured.output_spec import OutputSpec
from specrace.tokenizer.stream import start_of_partial_match


class Parts(NamedTuple):
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class ReplyParser:
    def __init__(self, form: OutputSpec) -> None:
        self.has_thought = form.thinking is not None and form.thinking.has_begun
        self._form = form
        self._is_lenient = not form.needs_grammar
        self._possible_call = re.compile(f"[{re.escape(form.convention.first_chars)}]")
        self._unread = ""
        self._is_last = False
        self._is_after_layout = self.has_thought and not form.has_prefill
        self._starts_line = self._starts_answer = True
        self._has_called = False
        self._new = Parts()
        self._may_decide: Callable[[str], bool] | None = None  # This is set while a possible call is in doubt.
        # A state returns whether the next one should have a look at once.
        self._state: Callable[[], bool] = self._answer
        if form.thinking is not None:
            self._state = self._thought if self.has_thought else self._opening

    @property
    def is_complete(self) -> bool:
        """Whether the reply has made the only call that it may."""
        return self._has_called and self._form.one_call

    def push(self, text: str, *, is_last: bool = False) -> Parts:
        """What this piece makes certain. After the last, nothing is held back."""
        self._unread += text
        if self._may_decide is not None and not is_last and not self._may_decide(text):
            return Parts()
        self._is_last, self._new, self._may_decide = is_last, Parts(), None
        while True:
            if self._is_after_layout:
                self._unread = self._unread.lstrip()
                self._is_after_layout = not self._unread
            if not self._state():
                return self._new

    def _opening(self) -> bool:
        assert self._form.thinking is not None
        cursor = self._cursor(0)
        try:
            self.has_thought = cursor.accept(self._form.thinking.start)
        except Incomplete:
            return False
        self._state = self._answer
        return not self.has_thought or self._skip(cursor.position, then=self._thought)

    def _thought(self) -> bool:
        assert self._form.thinking is not None
        tag = self._form.thinking.end
        end = self._unread.find(tag)
        if end < 0:
            end = len(self._unread) if self._is_last else start_of_partial_match(self._unread, tag)
        start, calls, end_of_calls = (
            self._find_calls(self._read_last_calls, end) if self._is_lenient else (end, None, 0)
        )
        has_ended = self._unread.startswith(tag, start) and start == end
        reasoning = self._take_text(start, is_final=self._is_last and start == len(self._unread))
        self._new = self._new._replace(reasoning=self._new.reasoning + reasoning)
        if calls is not None:
            return self._add_calls(calls, end_of_calls - len(reasoning))
        return has_ended and self._skip(end + len(tag) - len(reasoning), then=self._answer)

    def _answer(self) -> bool:
        start, calls, end_of_calls = self._find_calls(self._read_calls, len(self._unread))
        is_final = not self._form.functions or (self._is_last and calls is None)
        content = self._take_text(start, is_final=is_final)
        self._new = self._new._replace(content=self._new.content + content)
        return calls is not None and self._add_calls(calls, end_of_calls - len(content))

    def _find_calls(
        self, read: Callable[[Cursor], list[ToolCall]], limit: int
    ) -> tuple[int, list[ToolCall] | None, int]:
        """Return the start, the calls and the end of the first calls before `limit`. They are None while in doubt."""
        for match in self._possible_call.finditer(self._unread, 0, limit) if self._form.functions else ():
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
        if self._form.schema is not None and not cursor.starts_answer and not cursor.has_called:
            raise Mismatch  # The reply is JSON in the response format, and this is a part of it.
        return self._form.convention.read_calls(cursor, self._form.functions)

    def _read_last_calls(self, cursor: Cursor) -> list[ToolCall]:
        """Calls inside a thought count only if nothing follows them. The model then forgot to end its thought first."""
        assert self._form.thinking is not None
        calls = self._read_calls(cursor)
        while not cursor.is_at_end():
            if cursor.accept(self._form.thinking.end):
                if not cursor.is_at_end():
                    raise Mismatch
            else:
                calls += self._read_calls(cursor)
        return calls

    def _cursor(self, position: int) -> Cursor:
        before = self._unread[:position]
        return Cursor(
            self._unread,
            position,
            is_last=self._is_last,
            is_lenient=self._is_lenient,
            starts_line=not before.rpartition("\n")[2].strip() and (self._starts_line or "\n" in before),
            starts_answer=self._starts_answer and not before.strip(),
            has_called=self._has_called,
        )

    def _take_text(self, end: int, *, is_final: bool) -> str:
        """Take the text before `end`. White space at its end stays unread unless it is sure not to be layout."""
        text = self._unread[:end] if is_final else self._unread[:end].rstrip()
        self._unread = self._unread[len(text) :]
        if text:
            self._starts_line = self._starts_answer = False
        return text

    def _add_calls(self, calls: list[ToolCall], end: int) -> bool:
        if self._form.one_call:
            calls = [] if self._has_called else calls[:1]
        self._new = self._new._replace(tool_calls=(*self._new.tool_calls, *calls))
        self._has_called = True
        return self._skip(end, then=self._answer)

    def _skip(self, num_chars: int, *, then: Callable[[], bool]) -> bool:
        self._unread = self._unread[num_chars:]
        self._state, self._is_after_layout = then, True
        self._starts_line, self._starts_answer = True, not self._has_called
        return True
