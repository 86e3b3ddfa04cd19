"""Shapes that are the same every round.

A node is named by its ranks from the root: (1, 0) is the best candidate after the second-best candidate.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from specrace.trees.shape import Offer, Peek
from specrace.trees.tree import TokenTree

Ranks = tuple[int, ...]


class FixedShape:
    adaptive = False
    tokens_per_s = None

    def __init__(self, nodes: Collection[Ranks]) -> None:
        """With each node, `nodes` holds its parent (the root aside) and its earlier siblings."""
        self.size = len(nodes)
        self._num_children = Counter(node[:-1] for node in nodes)

    def grow(self, root_token: int, max_depth: int, peek: Peek | None = None) -> "_FixedGrowth":
        return _FixedGrowth(self._num_children, root_token, max_depth)


def chain(size: int) -> FixedShape:
    """One guess after another."""
    return FixedShape([(0,) * depth for depth in range(1, size + 1)])


def batch(size: int) -> FixedShape:
    """Alternatives for the next token."""
    return FixedShape([(rank,) for rank in range(size)])


class _FixedGrowth:
    def __init__(self, num_children: Counter[Ranks], root_token: int, max_depth: int) -> None:
        self.tree = TokenTree(root_token)
        self._num_children = num_children
        self._max_depth = max_depth
        self._ranks: dict[int, Ranks] = {0: ()}
        self._newest = [0]

    def wanted(self, offer: Offer) -> Sequence[tuple[int, int]]:
        nodes, self._newest = self._newest, []
        counts = [(node, self._num_children[self._ranks[node]]) for node in nodes]
        return [(node, count) for node, count in counts if count and self.tree.depths[node] < self._max_depth]

    def extend(self, node: int, tokens: Sequence[int], chances: Sequence[float]) -> None:
        for rank, token in enumerate(tokens):
            child = self.tree.add(node, token)
            self._ranks[child] = (*self._ranks[node], rank)
            self._newest.append(child)

    def result(self) -> TokenTree:
        return self.tree
