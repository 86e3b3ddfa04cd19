"""A tree of guesses about how a text goes on, and the contract of the shapes in trees/ that grow one."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrace.utils.checks import check_float, invalid_value

# A peek returns a node's candidates and their chances, the likeliest first, from sources that cost next to nothing.
Peek = Callable[[int], tuple[Sequence[int], Sequence[float]]]


class TokenTree:
    """Node 0 is the root: the text's last token. Every other node is a guess, and comes after its parent.

    `tokens`, `parents`, `depths` and `children` are lists with an entry for each node. `chances` and `sources` hold, by
    node, what `add` was given. Change them only through `add`.
    """

    def __init__(self, root_token: int) -> None:
        self.tokens = [root_token]
        self.parents = [0]  # The root is its own parent.
        self.depths = [0]
        self.children: list[dict[int, int]] = [{}]  # Each maps tokens to nodes, in the order they were added.
        self.chances: dict[int, float] = {}
        self.sources: dict[int, str] = {}

    def __len__(self) -> int:
        """Return the number of nodes with the root, which is the number of rows that it takes to verify them."""
        return len(self.tokens)

    def add(self, parent: int, token: int, *, chance: float | None = None, source: str | None = None) -> int:
        """Return the child of `parent` that guesses `token`. It is added unless it is there already.

        `chance` is the probability that the token follows its parent, and `source` is for `Chunk.source`. A node keeps
        the first of each that it is given.
        """
        token = operator.index(token)  # NumPy's integers are taken too.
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


class Sample(NamedTuple):
    """How a node's children were drawn, for rules that must know."""

    tokens: list[int]  # The tokens are in order, with any repeats.
    distribution: NDArray[np.float32]


class ModelViews(NamedTuple):
    """The functions through which a user's rule reads the models, while it verifies a tree."""

    draft_logits: Callable[[Sequence[int]], NDArray[np.float32] | None]  # The argument is a path from the root.
    embeddings: Callable[[list[int]], NDArray[np.float32]]  # The result is these rows of the target's embedding.


class DraftTree(TokenTree):
    """The engine's own tree, with what the planner and the rules need to know. Users never see one."""

    def __init__(self, root_token: int) -> None:
        super().__init__(root_token)
        self.weights = [1.0]  # The chance that the target gets to each node. Fixed shapes give only the root's.
        self.samples: dict[int, Sample] = {}  # A parent without one has fixed guesses. Races need none.
        self.models: ModelViews | None = None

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

    def subtree(self, nodes: Iterable[int]) -> "DraftTree":
        """Return a tree of the root and these ascending nodes, without any whose ancestor is left out."""
        tree, renumbered = DraftTree(self.tokens[0]), {0: 0}
        for node in nodes:
            if self.parents[node] in renumbered:
                renumbered[node] = tree.add(renumbered[self.parents[node]], self.tokens[node])
        tree.samples = {renumbered[node]: sample for node, sample in self.samples.items() if node in renumbered}
        if len(self.weights) == len(self):
            tree.weights = [self.weights[node] for node in renumbered]
        return tree


class DraftCall(NamedTuple):
    """The expected gain and the cost of one more call of the draft models."""

    coverage: float  # The chance that a node's candidates include the target's token.
    cost: float  # The call's time, in tokens that the engine would otherwise have produced.


class TreeBuilder:
    """One tree while it is drafted. The drafter calls `frontier`, then `extend` for each node, until that is empty."""

    def __init__(self, tree: DraftTree) -> None:
        self.tree = tree  # The tree holds all the candidates so far.

    def frontier(self, call: DraftCall) -> Sequence[tuple[int, int]]:
        """Return the nodes to expand next, each with the number of children to give it. Ancestors come first."""
        return []

    def extend(self, node: int, tokens: Sequence[int], chances: Sequence[float]) -> None:
        """Take a node's candidates, the best first. There may be fewer than were asked for."""

    def result(self) -> DraftTree:
        """Return the tree to verify."""
        return self.tree


class Shape(ABC):
    """A way to choose which of the drafter's candidates to pursue."""

    size: int  # A tree holds at most this many guesses.
    adaptive = False  # Whether the shape looks at the candidates' chances. Only races stay exact if it does.
    tokens_per_s: float | None = None  # The rate that converts the drafter's time into tokens, if time is weighed.

    @abstractmethod
    def builder(self, root_token: int, max_depth: int, peek: Peek | None = None) -> TreeBuilder: ...
