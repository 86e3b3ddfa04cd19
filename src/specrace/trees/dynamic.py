"""A tree that follows the drafter's confidence: deep where it is sure, wide where it is torn.

A node's weight is the product of the chances along its path, which estimates the probability that the target gets
there. Their sum is the number of guesses that a round is expected to accept, so the best tree of K nodes is the K
heaviest. No child outweighs its parent, so those do form a tree.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from specrace.trees.tree import TokenTree

_NODES_PER_CALL = 4  # a draft model takes hardly longer for four rows than for one
_CHILDREN_PER_NODE = 8
_WEIGHT_WORTH_A_CALL = 0.15


@dataclass(frozen=True)
class DynamicShape:
    size: int
    adaptive = True

    def grow(self, root_token: int, max_depth: int) -> "_DynamicGrowth":
        return _DynamicGrowth(self.size, root_token, max_depth)


class _DynamicGrowth:
    def __init__(self, size: int, root_token: int, max_depth: int) -> None:
        self.tree = TokenTree(root_token)
        self._size = size
        self._max_depth = max_depth
        self._weights = [1.0]
        self._expanded: set[int] = set()

    def wanted(self) -> Sequence[tuple[int, int]]:
        # The lightest of the best nodes is left out: its children could not join them.
        best = [0, *self._heaviest()][: self._size]
        nodes = [node for node in best if node not in self._expanded and self.tree.depths[node] < self._max_depth]
        nodes = nodes[: max(_NODES_PER_CALL, self._size // 4)]
        if sum(self._weights[node] for node in nodes) < _WEIGHT_WORTH_A_CALL:
            return []
        self._expanded.update(nodes)
        return [(node, min(self._size, _CHILDREN_PER_NODE)) for node in nodes]

    def extend(self, node: int, tokens: Sequence[int], chances: Sequence[float]) -> None:
        for token, chance in zip(tokens, chances, strict=True):
            self.tree.add(node, token)
            self._weights.append(self._weights[node] * chance)

    def result(self) -> TokenTree:
        return self.tree.subtree(sorted(self._heaviest()))

    def _heaviest(self) -> list[int]:
        # The sort is stable, so a parent stays ahead of a child of equal weight.
        return sorted(range(1, len(self.tree)), key=self._weights.__getitem__, reverse=True)[: self._size]
