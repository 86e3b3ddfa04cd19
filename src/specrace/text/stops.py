"""Finding stop strings in text that arrives in pieces.

Text that has been shown can't be taken back, so a tail that may grow into a stop string is held until the next
pieces decide. That tail is all the state there is, and it is shorter than the longest stop string.
"""

from collections.abc import Sequence

from specrace.errors import SpecraceError


class StopScanner:
    def __init__(self, stops: Sequence[str]) -> None:
        if "" in stops:
            raise SpecraceError("an empty stop string would end every reply at once; remove it")
        self._stops = tuple(stops)
        self._held = ""
        self.max_stop_chars = max(map(len, stops), default=0)
        self.stopped = False

    @property
    def num_chars_held(self) -> int:
        return len(self._held)

    def push(self, piece: str) -> str:
        """The new text that is sure to lie before any stop string."""
        if self.stopped:
            return ""
        text = self._held + piece
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(starts)]
        cut = min((start_of_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]

    def would_end_in_stop(self, piece: str) -> bool:
        return (self._held + piece).endswith(self._stops)

    def flush(self) -> str:
        """The held tail, now that nothing can complete it."""
        held, self._held = self._held, ""
        return held


def start_of_partial_match(text: str, stop: str) -> int:
    """Where the longest tail of `text` that begins `stop` starts; the end of `text` if there is none."""
    for start in range(max(0, len(text) - len(stop) + 1), len(text)):
        if text[start] == stop[0] and stop.startswith(text[start:]):
            return start
    return len(text)
