"""What followed the earlier occurrences of a text's ending.

Endings of a few fixed lengths are hashed, so adding a token and looking one up both take constant time. A collision
costs a wrong guess at worst.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

LENGTHS = (1, 2, 3, 5, 8, 14, 24)
MAX_LENGTH = LENGTHS[-1]


class Match(NamedTuple):
    length: int
    token: int  # that followed the last time
    repeats: int  # how many times in a row it did
    occurrences: int


class SuffixIndex:
    """Its memory is bounded: when `capacity` endings have come in, those from before them are dropped."""

    def __init__(self, capacity: int = 100_000) -> None:
        self._capacity = capacity
        self._recent: dict[int, tuple[int, int, int]] = {}
        self._older: dict[int, tuple[int, int, int]] = {}

    def __len__(self) -> int:
        return len(self._recent) + len(self._older)

    def add(self, text: tuple[int, ...], start: int) -> None:
        """Note what each token from `start` on followed."""
        for position in range(start, len(text)):
            token, recent, older = text[position], self._recent, self._older
            for length in LENGTHS:
                if length > position:
                    break
                key = hash(text[position - length : position])
                last, repeats, occurrences = recent.get(key) or older.get(key) or (token, 0, 0)
                recent[key] = token, repeats + 1 if last == token else 1, occurrences + 1
            if len(recent) >= self._capacity:
                self._recent, self._older = {}, recent

    def matches(self, ending: Sequence[int]) -> Iterator[Match]:
        """Longest first."""
        found = []
        for length in LENGTHS:
            key = hash(tuple(ending[-length:]))
            entry = self._recent.get(key) or self._older.get(key)
            if entry is None or length > len(ending):
                break
            found.append(Match(length, *entry))
        return reversed(found)
