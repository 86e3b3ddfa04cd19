"""An index of the n-grams in some texts, with what followed each.

N-grams of a few fixed lengths are hashed, so adding a token and looking up a suffix both take constant time. A hash
collision costs a wrong guess at worst. A text is added to a scope, and is found only there.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Match(NamedTuple):
    """The earlier occurrences of a suffix."""

    length: int
    token: int  # This followed the latest occurrence.
    repeats: int  # It followed this many occurrences in a row.
    occurrences: int


class NgramIndex:
    def __init__(self, lengths: Sequence[int], capacity: float = math.inf) -> None:
        """`lengths` ascend. When `capacity` n-grams have come in, those from before them are dropped."""
        self.num_tokens = 0  # This is the length of the text that was added last.
        self._lengths = lengths
        self._capacity = capacity
        self._recent: dict[int, tuple[int, int, int]] = {}
        self._older: dict[int, tuple[int, int, int]] = {}
        self._ends: dict[int, list[int]] | None = {} if capacity == math.inf else None

    def __len__(self) -> int:
        return len(self._recent) + len(self._older)

    def add(self, text: tuple[int, ...], start: int, scope: str = "") -> None:
        """Note the n-grams before each token from `start` on."""
        self.num_tokens, ends, salt = len(text), self._ends, hash(scope)
        for position in range(start, len(text)):
            token, recent, older = text[position], self._recent, self._older
            for length in self._lengths:
                if length > position:
                    break
                key = hash(text[position - length : position]) ^ salt
                last, repeats, occurrences = recent.get(key) or older.get(key) or (token, 0, 0)
                recent[key] = token, repeats + 1 if last == token else 1, occurrences + 1
                if ends is not None:
                    ends.setdefault(key, []).append(position)
            if len(recent) >= self._capacity:
                self._recent, self._older = {}, recent

    def matches(self, suffix: tuple[int, ...], scope: str = "") -> list[Match]:
        """Return a match for each length at which the suffix has occurred, the longest first."""
        found = []
        for length in self._lengths:
            key = hash(suffix[-length:]) ^ hash(scope)
            entry = self._recent.get(key) or self._older.get(key)
            if entry is None or length > len(suffix):
                break
            found.append(Match(length, *entry))
        return found[::-1]

    def positions_after(self, ngram: tuple[int, ...]) -> Sequence[int]:
        """Return the ascending positions that follow the n-gram. Only an index without a capacity keeps them."""
        assert self._ends is not None
        return self._ends.get(hash(ngram) ^ hash(""), ())
