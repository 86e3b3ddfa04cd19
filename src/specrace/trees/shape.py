"""What a tree shape is: a way to choose which of a drafter's candidates to pursue."""

from collections.abc import Sequence
from typing import Protocol

from specrace.trees.tree import TokenTree


class Growth(Protocol):
    """One tree while it is drafted. The drafter calls `wanted`, then `extend` for each node, until none is wanted."""

    tree: TokenTree  # all candidates so far

    def wanted(self) -> Sequence[tuple[int, int]]:
        """The nodes to expand next, each with the number of children that it should get. First of all, the root."""

    def extend(self, node: int, tokens: Sequence[int], chances: Sequence[float]) -> None:
        """Take a node's candidates, best first. There may be fewer than were asked for."""

    def result(self) -> TokenTree:
        """The tree to verify."""


class Shape(Protocol):
    @property
    def size(self) -> int:
        """The most guesses that a tree can hold."""

    @property
    def adaptive(self) -> bool:
        """Whether it looks at the candidates' chances. Only races stay exact if it does."""

    def grow(self, root_token: int, max_depth: int) -> Growth: ...
