"""The tokens that the target itself last rated highly after a token, or after a pair of tokens.

Every verified row yields such a list, accepted or not, so the table fills far faster than the text grows. The idea is
Token Recycling's (Luo et al. 2024).
"""

from collections import OrderedDict
from typing import NamedTuple

from specrace.backends.base import Logits
from specrace.errors import NonFiniteLogitsError

_NUM_FOLLOWERS = 6


class Followers(NamedTuple):
    tokens: list[int]
    probabilities: list[float]


class FollowerTable:
    def __init__(self, capacity: int = 30_000) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[tuple[int, ...], Followers] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def note(self, previous: int, token: int, logits: Logits, row: int) -> None:
        try:
            followers = Followers(*logits.top_k(row, _NUM_FOLLOWERS))
        except NonFiniteLogitsError:
            return  # if the text gets to this row, verification will say so
        for key in ((token,), (previous, token)):
            self._entries[key] = followers
            self._entries.move_to_end(key)
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)

    def after(self, ending: tuple[int, ...]) -> Followers | None:
        return self._entries.get(ending[-2:]) or self._entries.get(ending[-1:])
