"""Splitting a reply into reasoning, content and tool calls while it arrives.

Each state takes from the unread text only what no later text could change, so the parts do not depend on where the
pieces were cut. White space next to a thought or a call is layout, and belongs to no part.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from specrace.results import ToolCall
from specrace.structured.calls import end_of_value, read_calls
from specrace.structured.conventions import CALL, END_CALL, END_THINK, PYTHON_TAG, THINK, CallStyle, Thinking
from specrace.structured.form import Form
from specrace.text.stops import start_of_partial_match

# The closing tag may also stand in a string among the arguments.
_UP_TO_END_CALL = re.compile(rf'((?:[^"]|"(?:[^"\\]|\\.)*")*?){END_CALL}', re.DOTALL)
_LLAMA_OPENINGS = [tag + "{" + key for tag in ("", PYTHON_TAG) for key in ('"name"', '"type"')]


class Parts(NamedTuple):
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class ReplyParser:
    def __init__(self, form: Form) -> None:
        self.has_thought = form.thinking is Thinking.BEGUN
        self._form = form
        self._unread = ""
        self._is_last = False
        self._is_after_layout = self.has_thought
        self._has_called = False
        self._new = Parts()
        # A state returns whether the next one should have a look at once.
        self._answer: Callable[[], bool] = self._plain_text
        if form.functions:
            self._answer = self._llama_call if form.style is CallStyle.LLAMA else self._text_before_call
        states = {Thinking.NEVER: self._answer, Thinking.OPTIONAL: self._opening, Thinking.BEGUN: self._thought}
        self._state = states[form.thinking]

    @property
    def is_complete(self) -> bool:
        """Whether the reply has made the only call that it may."""
        return self._has_called and self._form.one_call

    def push(self, text: str, *, is_last: bool = False) -> Parts:
        """What this piece makes certain. After the last, nothing is held back."""
        self._unread += text
        self._is_last, self._new = is_last, Parts()
        while True:
            if self._is_after_layout:
                self._unread = self._unread.lstrip()
                self._is_after_layout = not self._unread
            if not self._state():
                return self._new

    def _opening(self) -> bool:
        start = self._unread.lstrip()
        if start.startswith(THINK):
            self.has_thought = True
            return self._skip(self._unread.index(THINK) + len(THINK), then=self._thought)
        if THINK.startswith(start) and not self._is_last:
            return False
        self._state = self._answer
        return True

    def _thought(self) -> bool:
        self._new = self._new._replace(reasoning=self._new.reasoning + self._take_before(END_THINK))
        end = self._unread.find(END_THINK)
        return end >= 0 and self._skip(end + len(END_THINK), then=self._answer)

    def _plain_text(self) -> bool:
        self._add_content(self._take(len(self._unread)))
        return False

    def _text_before_call(self) -> bool:
        self._add_content(self._take_before(CALL))
        if CALL not in self._unread:
            return False
        self._state = self._tagged_call
        return True

    def _tagged_call(self) -> bool:
        start = self._unread.index(CALL) + len(CALL)
        if self._unread[start:].lstrip()[:1] not in "{[":  # the text only mentions the tag
            self._add_content(self._take(start))
        elif END_CALL in self._unread and (body := _UP_TO_END_CALL.match(self._unread, start)):
            if self._add_calls(body[1]):
                return self._skip(body.end(), then=self._text_before_call)
            self._add_content(self._take(body.end()))
        else:
            return self._is_last and self._plain_text()
        self._state = self._text_before_call
        return True

    def _llama_call(self) -> bool:
        opening = "".join(self._unread.split(maxsplit=8)).removeprefix(";" if self._has_called else "")
        if any(opening.startswith(each) or each.startswith(opening) for each in _LLAMA_OPENINGS):
            start = self._unread.find("{")
            end = end_of_value(self._unread, start) if start >= 0 else None
            if end is None and not self._is_last:
                return False
            if end is not None and self._add_calls(self._unread[start:end]):
                return self._skip(end, then=self._llama_call)
        self._state = self._plain_text
        return True

    def _add_content(self, text: str) -> None:
        self._new = self._new._replace(content=self._new.content + text)

    def _add_calls(self, text: str) -> bool:
        calls = read_calls(text, self._form.functions)
        if not calls or (self._form.one_call and len(calls) + self._has_called > 1):
            return False
        self._new = self._new._replace(tool_calls=(*self._new.tool_calls, *calls))
        self._has_called = True
        return True

    def _take_before(self, marker: str) -> str:
        """The text that is sure to lie before the marker, and before the white space that leads up to it."""
        end = self._unread.find(marker)
        if end < 0 and self._is_last:
            return self._take(len(self._unread))
        end = start_of_partial_match(self._unread, marker) if end < 0 else end
        return self._take(len(self._unread[:end].rstrip()))

    def _take(self, num_chars: int) -> str:
        taken, self._unread = self._unread[:num_chars], self._unread[num_chars:]
        return taken

    def _skip(self, num_chars: int, *, then: Callable[[], bool]) -> bool:
        self._take(num_chars)
        self._state, self._is_after_layout = then, True
        return True
