"""Following the text that the user expects, and finding the place in it again after an edit."""

import bisect
import weakref
from collections import defaultdict
from typing import NamedTuple

_LENGTHS = (8, 4, 2, 1)


class Place(NamedTuple):
    cursor: int  # the index of the token that should come next
    run: int  # how many tokens before it agree with the output
    anchor: int  # the last cursor that a long run confirmed


class Prediction:
    def __init__(self, tokens: tuple[int, ...]) -> None:
        self._tokens = tokens
        self._ends: defaultdict[int, list[int]] = defaultdict(list)  # ascending, by the hash of what ends there
        for length in _LENGTHS:
            for end in range(length, len(tokens) + 1):
                self._ends[hash(tokens[end - length : end])].append(end)
        self.start = Place(0, 1, 0)

    def next_token(self, place: Place) -> int | None:
        return self._tokens[place.cursor] if place.run and place.cursor < len(self._tokens) else None

    def advance(self, place: Place, ending: tuple[int, ...]) -> Place:
        """The place after the last token of `ending`."""
        run = place.run + 1 if self.next_token(place) == ending[-1] else 0
        if run >= _LENGTHS[0]:
            return Place(place.cursor + 1, run, place.cursor + 1)
        # A short run may be chance. Look for a longer one, and of several take the first past the last sure place.
        for length in _LENGTHS:
            if run < length <= len(ending) and (ends := self._ends.get(hash(ending[-length:]))):
                nearest = min(bisect.bisect_left(ends, place.anchor), len(ends) - 1)
                return Place(ends[nearest], length, place.anchor)
        return Place(place.cursor + 1, run, place.anchor)


_in_use: weakref.WeakValueDictionary[tuple[int, ...], Prediction] = weakref.WeakValueDictionary()


def indexed(tokens: tuple[int, ...]) -> Prediction:
    """Several replies to one prompt share the index, which takes long to build."""
    prediction = _in_use[tokens] = _in_use.get(tokens) or Prediction(tokens)
    return prediction
