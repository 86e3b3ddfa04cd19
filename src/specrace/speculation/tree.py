"""A tree of guesses about how a text goes on, and the contract of the shapes in trees/ that grow one."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from specrace.utils.checks import check_float, invalid_value

# This returns a node's candidates and their chances, the likeliest first, from sources that cost next to nothing.
Peek = Callable[[int], tuple[Sequence[int], Sequence[float]]]


class Sample(NamedTuple):
    """This records how a node's children were drawn, for rules that must know."""

    tokens: list[int]  # They are in order, with any repeats.
    distribution: NDArray[np.float32]


class ModelViews(NamedTuple):
    """A user's rule reads the models through these, while it verifies a tree."""

    draft_logits: Callable[[Sequence[int]], NDArray[np.float32] | None]  # It takes a path from the root.
    embeddings: Callable[[list[int]], NDArray[np.float32]]  # It returns these rows of the target's.


class TokenTree:
    """Node 0 is the root: the text's last token. Every other node is a guess, and comes after its parent.

    `tokens`, `parents`, `depths` and `children` are lists with an entry for each node. Change them only through `add`.
    """

    def __init__(self, root_token: int) -> None:
        self.tokens = [root_token]
        self.parents = [0]  # The root is its own parent.
        self.depths = [0]
        self.children: list[dict[int, int]] = [{}]  # Each maps tokens to nodes, in the order they were added.
        self.samples: dict[int, Sample] = {}  # A parent without one has fixed guesses. Races need none.
        self._samples = self.samples  # MOVED
        self.weights = [1.0]  # This is the chance that the target gets to each node.
        self.chances: dict[int, float] = {}  # This and the next hold what a user's drafter said of its guesses.
        self.sources: dict[int, str] = {}
        self.models: ModelViews | None = None

    def __len__(self) -> int:
        """Return the number of nodes with the root, which is the number of rows that it takes to verify them."""
        return len(self.tokens)

    def add(self, parent: int, token: int, *, chance: float | None = None, source: str | None = None) -> int:
        """Return the child of `parent` that guesses `token`. It is added unless it is there already.

        `chance` is the probability that the token follows its parent, and `source` is for `Chunk.source`. A node keeps
        the first of each that it is given.
        """
        token = operator.index(token)  # This also takes NumPy's integers.
        node = self.children[parent].setdefault(token, len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(self.depths[parent] + 1)
            self.children.append({})
        if chance is not None:
            self.chances.setdefault(node, check_float("a guess's chance", chance, 0, 1))
        if source is not None:
            if not isinstance(source, str) or not source:
                raise invalid_value("a guess's source", source, "a string that is not empty")
            self.sources.setdefault(node, source)
        return node

    def add_chain(self, tokens: Iterable[int], parent: int = 0, *, source: str | None = None) -> int:
        """Add tokens that follow one another, and return the last node."""
        for token in tokens:
            parent = self.add(parent, token, source=source)
        return parent

    def path(self, node: int) -> list[int]:
        """Return the guesses that lead from the root to `node`."""
        tokens = []
        while node:
            tokens.append(self.tokens[node])
            node = self.parents[node]
        return tokens[::-1]

    def find(self, path: Iterable[int]) -> int | None:
        """Return the node that these guesses lead to, if they are in the tree."""
        node: int | None = 0
        for token in path:
            node = None if node is None else self.children[node].get(token)
        return node

    def walk(self, tokens: Iterable[int]) -> Iterator[tuple[int, int]]:
        """Follow tokens down from the root. Yield each with the node before it, up to the first that is no guess."""
        node: int | None = 0
        for token in tokens:
            if node is None:
                return
            yield node, token
            node = self.children[node].get(token)

    def subtree(self, nodes: Iterable[int]) -> "TokenTree":
        """Return a tree of the root and these ascending nodes, without any whose ancestor is left out."""
        tree, renumbered = TokenTree(self.tokens[0]), {0: 0}
        for node in nodes:
            if self.parents[node] in renumbered:
                renumbered[node] = tree.add(renumbered[self.parents[node]], self.tokens[node])
        tree.samples = {renumbered[node]: each for node, each in self.samples.items() if node in renumbered}
        tree.chances = {renumbered[node]: each for node, each in self.chances.items() if node in renumbered}
        tree.sources = {renumbered[node]: each for node, each in self.sources.items() if node in renumbered}
        if len(self.weights) == len(self):
            tree.weights = [self.weights[node] for node in renumbered]
        return tree


DraftTree = TokenTree  # MOVED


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
    """A way to choose which of the drafter's candidates to pursue."""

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
