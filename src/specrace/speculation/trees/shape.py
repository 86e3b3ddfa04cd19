"""What a tree shape is: a way to choose which of a drafter's candidates to pursue."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from specrace.speculation.tree import TokenTree

# A node's candidates and their chances, likeliest first, from a source that costs next to nothing.
Peek = Callable[[int], tuple[Sequence[int], Sequence[float]]]


class Offer(NamedTuple):
    """The terms of one more draft call."""

    reach: float  # how much of a node's weight its candidates usually cover
    price: float  # in tokens


class Growth(Protocol):
    """One tree while it is drafted. The drafter calls `wanted`, then `extend` for each node, until none is wanted."""

    tree: TokenTree  # all candidates so far

    def wanted(self, offer: Offer) -> Sequence[tuple[int, int]]:
        """The nodes to expand next, each with the number of children to give it. Ancestors come first."""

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

    @property
    def tokens_per_s(self) -> float | None:
        """What the drafter's time is worth, if it is to be weighed at all."""

    def grow(self, root_token: int, max_depth: int, peek: Peek | None = None) -> Growth: ...
