"""Finds a request's stops in the answer alone.

Whether a piece of a reply is a thought, a call, layout or the answer may become clear only later. So the parser does
the asking, about text that it knows to be the answer, and that is still in its buffer.
"""

from collections import deque
from collections.abc import Sequence

from specrace.structured.cursor import find_first


class AnswerStops:
    """Positions count the characters that the parser has received."""

    def __init__(self, strings: Sequence[str] = ()) -> None:
        self.strings = strings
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
            limit, may_go_on, self.has_stopped = start, False, True
        first = min(max(self._first_position - offset, 0), limit)
        index, self.stop_string = find_first(buffer[first:limit], self.strings, is_last=not may_go_on)
        self.has_stopped |= self.stop_string is not None
        return first + index
