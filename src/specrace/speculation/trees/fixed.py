"""Shapes that are the same every round.

A node is named by its ranks from the root: (2, 1) is the first candidate after the second candidate.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from specrace.speculation.tree import DraftCall, DraftTree, Peek, Shape, TreeBuilder

Ranks = tuple[int, ...]


class FixedShape(Shape):
    def __init__(self, nodes: Iterable[Ranks]) -> None:
        """If `nodes` holds a node, it must also hold its earlier siblings, and its parent unless that is the root."""
        self.nodes = list(nodes)
        self.size = len(self.nodes)
        self.num_children = Counter(node[:-1] for node in self.nodes)
        self.is_chain = len(self.num_children) == self.size

    def builder(self, root_token: int, max_depth: int, peek: Peek | None = None) -> "_FixedBuilder":
        return _FixedBuilder(self.num_children, root_token, max_depth)


def fanout(widths: Sequence[int]) -> FixedShape:
    """Return the shape in which every node of a depth has the same number of children."""
    choices = [range(1, width + 1) for width in widths]
    return FixedShape(node for depth in range(len(widths)) for node in itertools.product(*choices[: depth + 1]))


def chain(size: int) -> FixedShape:
    """Return the shape with one guess after another."""
    return fanout([1] * size)


def batch(size: int) -> FixedShape:
    """Return the shape with `size` alternatives for the next token."""
    return fanout([size])


class _FixedBuilder(TreeBuilder):
    """Guesses drawn with replacement may agree. Their node then stands for several of the shape's, with all their
    children."""

    def __init__(self, num_children: Counter[Ranks], root_token: int, max_depth: int) -> None:
        super().__init__(DraftTree(root_token))
        self._num_children = num_children
        self._max_depth = max_depth
        self._newest: dict[int, list[Ranks]] = {0: [()]}
        self._vacancies: dict[int, list[Ranks]] = {}  # The children that each node may get.

    def frontier(self, call: DraftCall) -> Sequence[tuple[int, int]]:
        self._vacancies = {
            node: [(*name, rank + 1) for name in names for rank in range(self._num_children[name])]
            for node, names in self._newest.items()
            if self.tree.depths[node] < self._max_depth
        }
        self._newest = {}
        return [(node, len(names)) for node, names in self._vacancies.items() if names]

    def extend(self, node: int, tokens: Sequence[int], chances: Sequence[float]) -> None:
        for token, name in zip(tokens, self._vacancies[node], strict=False):
            self._newest.setdefault(self.tree.add(node, token), []).append(name)


class GivenBuilder(TreeBuilder):
    """Keeps a tree that is complete already, and only gives it the weights that the planner prunes by."""

    def __init__(self, tree: DraftTree, peek: Peek) -> None:
        super().__init__(tree)
        self._peek = peek

    def result(self) -> DraftTree:
        weights = self.tree.weights = [1.0] + [0.0] * (len(self.tree) - 1)
        for node, children in enumerate(self.tree.children):
            for token, chance in zip(*self._peek(node), strict=True):
                weights[children[token]] = weights[node] * chance
        return self.tree
