"""Finding stop strings in text that arrives in pieces.

Text that has been shown can't be taken back, so a tail that may grow into a stop string is held until the next
pieces decide. That tail is all the state there is, and it is shorter than the longest stop string.

Special tokens have no text in a reply, but a stop string may name one, as "<|im_end|>" and "\\n<|user|>" do. Each token
that is named gets a placeholder character, which the scanner matches like any other and never lets out.
"""

from collections.abc import Mapping, Sequence

from specrace.errors import SpecraceError
from specrace.tokenizer.vocabulary import Vocabulary

_FIRST_PLACEHOLDER = 0xD800  # Decoded text never contains a surrogate.


def special_tokens_in(stops: Sequence[str], vocabulary: Vocabulary) -> dict[int, str]:
    """Return the special tokens whose whole text appears in a stop string, by id."""
    joined = "\0".join(stops)
    return {token: text for token, text in vocabulary.special_tokens.items() if text in joined}


class StopScanner:
    def __init__(self, stops: Sequence[str], special_tokens: Mapping[int, str]) -> None:
        if "" in stops:
            raise SpecraceError("an empty stop string would end every reply at once; remove it")
        self.placeholders = {token: chr(code) for code, token in enumerate(special_tokens, _FIRST_PLACEHOLDER)}
        self._without_placeholders = dict.fromkeys(map(ord, self.placeholders.values()))
        with_placeholders = list(stops)
        for token in sorted(special_tokens, key=lambda token: -len(special_tokens[token])):
            with_placeholders = [
                stop.replace(special_tokens[token], self.placeholders[token]) for stop in with_placeholders
            ]
        self._stops = tuple({*stops, *with_placeholders})  # A model may also spell a special token letter by letter.
        self._held = ""
        self.max_stop_chars = max(map(len, stops), default=0)
        self.stopped = False

    @property
    def num_chars_held(self) -> int:
        return len(self._visible(self._held))

    @property
    def may_have_begun(self) -> bool:
        """Whether what follows the text that was let out is a stop string, or may be the start of one."""
        return self.stopped or bool(self._held)

    def push(self, piece: str) -> str:
        """The new text that is sure to lie before any stop string."""
        if self.stopped:
            return ""
        text = self._held + piece
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return self._visible(text[: min(starts)])
        cut = min((start_of_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return self._visible(text[:cut])

    def would_end_in_stop(self, piece: str) -> bool:
        return (self._held + piece).endswith(self._stops)

    def flush(self) -> str:
        """The held tail, now that nothing can complete it."""
        held, self._held = self._held, ""
        return self._visible(held)

    def _visible(self, text: str) -> str:
        return text.translate(self._without_placeholders)


def start_of_partial_match(text: str, stop: str) -> int:
    """Where the longest tail of `text` that begins `stop` starts; the end of `text` if there is none."""
    for start in range(max(0, len(text) - len(stop) + 1), len(text)):
        if text[start] == stop[0] and stop.startswith(text[start:]):
            return start
    return len(text)
