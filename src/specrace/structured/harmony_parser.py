"""Splits a reply in gpt-oss's Harmony format, which `conventions/harmony.py` describes, into its parts."""

from collections.abc import Callable
from dataclasses import replace

from specrace.outputs import ToolCall
from specrace.structured.answer_stops import AnswerStops
from specrace.structured.conventions import HARMONY
from specrace.structured.conventions.harmony import CHANNEL, END, MESSAGE, START, parse_header
from specrace.structured.cursor import Cursor, Incomplete, Mismatch, find_first
from specrace.structured.output_parser import OutputParser, Parts
from specrace.structured.output_spec import OutputSpec

_BETWEEN_MESSAGES = "\n\n"


class HarmonyParser:
    """A state machine with the contract of `OutputParser`: the parts do not depend on where the pieces were cut.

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
        self._channel = (
            "final" if spec.schema is not None and not spec.functions else ""
        )  # A call may follow a prefill.
        self._part_has_text = {"content": False, "reasoning": False}
        self._message_has_text = False
        self._new = dict.fromkeys(self._part_has_text, "")
        self._new_calls: list[ToolCall] = []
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
        self._is_last, self._may_decide = is_last, None
        self._new, self._new_calls = dict.fromkeys(self._new, ""), []
        try:
            while self._state():
                pass
        except Incomplete as incomplete:
            self._may_decide = incomplete.may_decide
        rest = self._content.push(self._new["content"], is_last=is_last)
        return Parts(rest.content, self._new["reasoning"], (*self._new_calls, *rest.tool_calls))

    def _header(self) -> bool:
        cursor = self._cursor()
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
        self._new_calls += [] if self.is_complete else calls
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
            self._new[part] += _BETWEEN_MESSAGES + text if follows_another else text
            self._part_has_text[part] = self._message_has_text = True
        self._buffer = self._buffer[end:]
        return ending is not None and self._move(0, self._header)

    def _cursor(self) -> Cursor:
        return Cursor(self._buffer, is_last=self._is_last)

    def _move(self, num_chars: int, state: Callable[[], bool]) -> bool:
        self._buffer, self._state = self._buffer[num_chars:], state
        return True
