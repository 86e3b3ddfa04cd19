"""Splits the text of a reply into reasoning, content and tool calls while it arrives."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from specrace.outputs import ToolCall
from specrace.structured.conventions import HARMONY
from specrace.structured.conventions.harmony import CHANNEL, END, MESSAGE, START, parse_header
from specrace.structured.cursor import Cursor, Incomplete, Mismatch, find_first
from specrace.structured.output_spec import OutputSpec

_BETWEEN_MESSAGES = "\n\n"


class Parts(NamedTuple):
    """The parts of a piece of a reply."""

    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    def then(self, later: "Parts") -> "Parts":
        return Parts(self.content + later.content, self.reasoning + later.reasoning, self.tool_calls + later.tool_calls)


class AnswerStops:
    """Finds a request's stops in the answer alone. Positions count the characters that the parser has received.

    Whether a piece of a reply is a thought, a call, layout or the answer may become clear only later. So the parser
    does the asking, about text that it knows to be the answer, and that is still in its buffer.
    """

    def __init__(self, strings: Sequence[str] = (), *, are_included: bool = False) -> None:
        self.strings = strings
        self.are_included = are_included  # If so, the answer ends after its stop.
        self.are_active = True  # If not, no stop may start in the text that is received next.
        self.is_at_stop_token = False  # If so, the text that is received next is that of a stop token.
        self.has_stopped = False
        self.stop_string: str | None = None
        self._num_chars = 0
        self._first_position = 0
        self._stop_tokens: deque[range] = deque()

    def receive(self, text: str) -> None:
        start, self._num_chars = self._num_chars, self._num_chars + len(text)
        if not self.are_active:
            self._first_position = self._num_chars
        elif self.is_at_stop_token and text:
            self._stop_tokens.append(range(start, self._num_chars))

    def end_of_answer(self, buffer: str, limit: int, *, may_go_on: bool) -> int:
        """Return how much of the buffer is sure to lie before any stop, given that it is the answer up to `limit`."""
        offset = self._num_chars - len(buffer)
        while self._stop_tokens and self._stop_tokens[0].stop <= offset:
            self._stop_tokens.popleft()
        if self._stop_tokens and (start := max(self._stop_tokens[0].start - offset, 0)) < limit:
            limit = min(self._stop_tokens[0].stop - offset, limit) if self.are_included else start
            may_go_on, self.has_stopped = False, True
        first = min(max(self._first_position - offset, 0), limit)
        index, self.stop_string = find_first(buffer[first:limit], self.strings, is_last=not may_go_on)
        self.has_stopped |= self.stop_string is not None
        return first + index + (len(self.stop_string or "") if self.are_included else 0)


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
        self._may_decide: Callable[[str], bool] | None = None  # Set while a possible call is in doubt.
        # Each state is a method, which returns True if it has moved to another state that should run at once.
        self._state: Callable[[], bool] = self._answer
        if spec.thinking is not None:
            self._state = self._thought if self.has_thought else self._opening

    @property
    def is_complete(self) -> bool:
        """Whether the reply has made the only call that it may."""
        return self._has_called and self._spec.one_call

    @property
    def is_in_thought(self) -> bool:
        return self._state == self._thought

    @property
    def num_chars_held(self) -> int:
        """How many of the last characters are in no part yet or, after a stop, were cut off."""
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
        self._new = self._new.then(Parts(reasoning=reasoning))
        if calls is not None:
            return self._add_calls(calls, calls_end - len(reasoning))
        return has_ended and self._skip(end + len(tag) - len(reasoning), then=self._answer)

    def _answer(self) -> bool:
        end, tag = find_first(self._buffer, self._tags_in_answer, is_last=self._is_last)
        start, calls, calls_end = self._find_calls(self._read_calls, end)
        may_go_on = calls is None and (tag is None or start < end) and not self._is_last
        limit = self._stops.end_of_answer(self._buffer, start, may_go_on=may_go_on)
        has_stopped = self._stops.has_stopped
        trims_at_stop = self.has_thought and bool(self._stops.strings) and not self._stops.are_included
        if has_stopped:
            is_final = not trims_at_stop
        elif self._spec.functions:
            is_final = self._is_last and calls is None and tag is None
        else:
            is_final = not (trims_at_stop and may_go_on)
        content = self._take_text(limit, is_final=is_final)
        self._new = self._new.then(Parts(content))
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
        if self._spec.has_format and not cursor.starts_answer and not cursor.has_called:
            raise Mismatch  # The reply is in the response format, and this is a part of it.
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
        self._new = self._new.then(Parts(tool_calls=tuple(calls)))
        self._has_called = True
        return self._skip(end, then=self._answer)

    def _skip(self, num_chars: int, *, then: Callable[[], bool]) -> bool:
        self._buffer = self._buffer[num_chars:]
        self._state, self._is_after_layout = then, True
        self._starts_line, self._starts_answer = True, not self._has_called
        return True


class HarmonyParser:
    """Does `OutputParser`'s job for gpt-oss's Harmony format, which `conventions/harmony.py` describes.

    The channel "analysis" is reasoning, a message to a known function is a call, and all else is content.
    """

    def __init__(self, spec: OutputSpec, stops: AnswerStops | None = None) -> None:
        self.has_thought = False
        self._spec = spec
        # If the template could not show the tools, the model writes its calls in the content, as we taught it.
        self._content = OutputParser(replace(spec, functions={}) if spec.convention is HARMONY else spec, stops)
        self._buffer = ""
        self._is_last = False
        self._may_decide: Callable[[str], bool] | None = None
        # With functions, a call may follow a prefill.
        self._channel = "final" if spec.has_format and not spec.functions else ""
        self._part_has_text = {"content": False, "reasoning": False}
        self._message_has_text = False
        self._new = Parts()
        self._has_called = False
        self._state: Callable[[], bool] = self._body if spec.is_past_header else self._header

    @property
    def is_complete(self) -> bool:
        return self._content.is_complete or (self._has_called and self._spec.one_call)

    @property
    def is_in_thought(self) -> bool:
        """A header counts as a thought, since it is no part of the answer either."""
        return self._state == self._header or self._channel == "analysis"

    @property
    def num_chars_held(self) -> int:
        return len(self._buffer) + self._content.num_chars_held

    def push(self, text: str, *, is_last: bool = False) -> Parts:
        self._buffer += text
        if self._may_decide is not None and not is_last and not self._may_decide(text):
            return Parts()
        self._is_last, self._new, self._may_decide = is_last, Parts(), None
        try:
            while self._state():
                pass
        except Incomplete as incomplete:
            self._may_decide = incomplete.may_decide
        rest = self._content.push(self._new.content, is_last=is_last)
        return Parts(rest.content, self._new.reasoning, self._new.tool_calls + rest.tool_calls)

    def _header(self) -> bool:
        cursor = Cursor(self._buffer, is_last=self._is_last)
        if cursor.is_at_end():
            return False
        if cursor.accept(END):
            return self._move(cursor.position, self._header)
        self._channel, self._message_has_text = "", False
        if not cursor.is_at(START, CHANNEL, MESSAGE, "to="):  # The model has left the header out.
            return self._move(0, self._body)
        if MESSAGE not in self._buffer:
            return False  # A header that is cut off belongs to no part.
        header, _, body = self._buffer.partition(MESSAGE)
        channel, recipient = parse_header(header)
        if not recipient:
            self._channel = channel
            self.has_thought |= channel == "analysis"
            self._content.has_thought = self.has_thought
            return self._move(len(header + MESSAGE), self._body)
        try:
            calls = HARMONY.read_calls(cursor, self._spec.functions)
        except Mismatch:
            self._buffer = f"to={recipient} {body}"
            return self._move(0, self._body)
        self._new = self._new.then(Parts(tool_calls=() if self.is_complete else tuple(calls)))
        self._has_called = True
        return self._move(cursor.position, self._header)

    def _body(self) -> bool:
        endings: tuple[str, ...] = (END, START, CHANNEL)  # A sloppy model starts a header without ending its message.
        if self._spec.needs_grammar:
            endings = () if self._channel == "final" else (END,)
        end, ending = find_first(self._buffer, endings, is_last=self._is_last)
        if text := self._buffer[:end]:
            part = "reasoning" if self._channel == "analysis" else "content"
            follows_another = self._part_has_text[part] and not self._message_has_text
            text = _BETWEEN_MESSAGES + text if follows_another else text
            self._new = self._new.then(Parts(reasoning=text) if part == "reasoning" else Parts(text))
            self._part_has_text[part] = self._message_has_text = True
        self._buffer = self._buffer[end:]
        return ending is not None and self._move(0, self._header)

    def _move(self, num_chars: int, state: Callable[[], bool]) -> bool:
        self._buffer, self._state = self._buffer[num_chars:], state
        return True
