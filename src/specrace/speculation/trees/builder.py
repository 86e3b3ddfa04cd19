"""What a tree shape is: a way to choose which of the drafter's candidates to pursue."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from specrace.speculation.tree import TokenTree

# This returns a node's candidates and their chances, the likeliest first, from sources that cost next to nothing.
Peek = Callable[[int], tuple[Sequence[int], Sequence[float]]]


class DraftCall(NamedTuple):
    """The expected gain and the cost of one more call of the draft models."""

    coverage: float  # This is the chance that a node's candidates include the target's token.
    cost: float  # This is the call's time, in tokens that the engine would otherwise have produced.


class TreeBuilder(Protocol):
    """One tree while it is drafted. The drafter calls `frontier`, then `extend` for each node, until that is empty."""

    tree: TokenTree  # It holds all the candidates so far.

    def frontier(self, call: DraftCall) -> Sequence[tuple[int, int]]:
        """Return the nodes to expand next, each with the number of children to give it. Ancestors come first."""

    def extend(self, node: int, tokens: Sequence[int], chances: Sequence[float]) -> None:
        """Take a node's candidates, the best first. There may be fewer than were asked for."""

    def result(self) -> TokenTree:
        """Return the tree to verify."""


class Shape(Protocol):
    @property
    def size(self) -> int:
        """A tree holds at most this many guesses."""

    @property
    def adaptive(self) -> bool:
        """Whether it looks at the candidates' chances. Only races stay exact if it does."""

    @property
    def tokens_per_s(self) -> float | None:
        """This converts the drafter's time into tokens. It is None if time is not to be weighed."""

    def builder(self, root_token: int, max_depth: int, peek: Peek | None = None) -> TreeBuilder: ...
