"""The bookkeeping of a cache that is written in Python."""

import copy
from collections.abc import Sequence
from typing import Self


class SlotTable:
    """The token, the parent and the position of each slot of a cache. Subclasses add what the model computed.

    The *trunk* is the run of first slots whose number equals their position.
    """

    min_slots = 0

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.positions: list[int] = []

    def __len__(self) -> int:
        return len(self.tokens)

    def extend(self, tokens: Sequence[int], parents: Sequence[int]) -> range:
        """Append the tokens, and return the slots that they take."""
        for token, parent in zip(tokens, parents, strict=True):
            self.tokens.append(token)
            self.parents.append(parent)
            self.positions.append(self.positions[parent] + 1 if parent >= 0 else 0)
        return range(len(self) - len(tokens), len(self))

    def path(self, slot: int) -> tuple[int, list[int]]:
        """Return how many slots of the trunk lie on the path to `slot`, and the path's slots after those."""
        branch = []
        while self.positions[slot] != slot:
            branch.append(slot)
            slot = self.parents[slot]
        return slot + 1, branch[::-1]

    def text(self, slot: int) -> list[int]:
        """Return the tokens on the path to `slot`, its own included."""
        trunk, branch = self.path(slot)
        return self.tokens[:trunk] + [self.tokens[node] for node in branch]

    def keep(self, slot: int, /) -> None:
        self._retain(*self.path(slot))

    def trim(self, num_slots: int, /) -> None:
        self._retain(num_slots, [])

    def fork(self) -> Self:
        clone = copy.copy(self)
        clone.tokens, clone.parents, clone.positions = list(self.tokens), list(self.parents), list(self.positions)
        return clone

    def _retain(self, num_slots: int, branch: Sequence[int]) -> None:
        """Keep the first `num_slots` slots, and after them `branch`, which continues from the last of those."""
        end = num_slots + len(branch)
        self.tokens[num_slots:] = [self.tokens[slot] for slot in branch]
        self.parents[num_slots:] = range(num_slots - 1, end - 1)
        self.positions[num_slots:] = range(num_slots, end)
