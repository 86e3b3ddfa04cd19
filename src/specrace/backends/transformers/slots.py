"""The part of a cache that every way of running a model shares: which token lies in each slot, and after which."""

import copy
from collections.abc import Sequence
from typing import Self


class Slots:
    """The *trunk* is the run of slots whose number equals their position. Subclasses add what the model computed."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.positions: list[int] = []

    def __len__(self) -> int:
        return len(self.tokens)

    def extend(self, tokens: Sequence[int], parents: Sequence[int]) -> range:
        """The slots that the tokens take."""
        start = len(self)
        for token, parent in zip(tokens, parents, strict=True):
            self.tokens.append(token)
            self.parents.append(parent)
            self.positions.append(self.positions[parent] + 1 if parent >= 0 else 0)
        return range(start, len(self))

    def path(self, slot: int) -> tuple[int, list[int]]:
        """The way to a slot: the length of trunk that it follows, and the slots after that."""
        branch = []
        while self.positions[slot] != slot:
            branch.append(slot)
            slot = self.parents[slot]
        return slot + 1, branch[::-1]

    def text(self, slot: int) -> list[int]:
        trunk, branch = self.path(slot)
        return self.tokens[:trunk] + [self.tokens[each] for each in branch]

    def keep(self, slot: int, /) -> None:
        self._retain(*self.path(slot))

    def trim(self, num_slots: int, /) -> None:
        self._retain(num_slots, [])

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.tokens, twin.parents, twin.positions = list(self.tokens), list(self.parents), list(self.positions)
        return twin

    def _retain(self, num_slots: int, branch: Sequence[int]) -> None:
        """Keep the first slots, and after them the branch, which goes on from the last of those."""
        end = num_slots + len(branch)
        self.tokens[num_slots:] = [self.tokens[slot] for slot in branch]
        self.parents[num_slots:] = range(num_slots - 1, end - 1)
        self.positions[num_slots:] = range(num_slots, end)
