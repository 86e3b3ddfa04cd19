"""A tree that follows the drafter's confidence: deep where it is sure, and wide where it is not.

A node's weight is the product of the chances along its path, which estimates the probability that the target gets
there. The weights add up to the number of guesses that a round should accept, so the best tree holds the heaviest
nodes, for as long as they outweigh the cost of a row. No child outweighs its parent, so those do form a tree. This is
Kobus & Gündüz's priority-queue construction, with each node's own chances in place of their average.
"""

import heapq
from collections.abc import Sequence

from specrace.speculation.tree import DraftCall, DraftTree, Peek, Shape, TreeBuilder

_NODES_PER_CALL = 6  # A draft model takes hardly longer for a few rows than for one.
_CHILDREN_PER_NODE = 8
_LOOKAHEAD_BONUS = 1.3  # Children are worth more than their weight, because they can be expanded in turn.


class DynamicShape(Shape):
    adaptive = True

    def __init__(self, row_costs: Sequence[float], tokens_per_s: float | None = None, branches: bool = True) -> None:
        self.row_costs, self.size = row_costs, len(row_costs)  # Successive guesses' costs in tokens, which never fall.
        self.tokens_per_s = tokens_per_s
        self.branches = branches  # If False, the tree is a chain of whatever length pays.

    def builder(self, root_token: int, max_depth: int, peek: Peek | None = None) -> "_DynamicBuilder":
        return _DynamicBuilder(self, root_token, max_depth, peek)


def dynamic(size: int) -> DynamicShape:
    """Return the shape that holds the best `size` guesses, whatever they cost."""
    return DynamicShape([0.0] * size)


class _DynamicBuilder(TreeBuilder):
    def __init__(self, shape: DynamicShape, root_token: int, max_depth: int, peek: Peek | None) -> None:
        super().__init__(DraftTree(root_token))
        self._row_costs = shape.row_costs
        self._branches = shape.branches
        self._max_depth = max_depth
        self._peek = peek
        self._candidates: dict[int, tuple[Sequence[int], Sequence[float]]] = {}
        self._expanded: set[int] = set()
        # The best tree's nodes, the heaviest first. The dict is empty when it is out of date.
        self._weights: dict[int, float] = {}

    def frontier(self, call: DraftCall) -> Sequence[tuple[int, int]]:
        weights, size = self._best(), len(self._row_costs)
        # A new node must pay for a further row, or push out the lightest node.
        threshold = min(self._row_costs[len(weights) - 1] if len(weights) <= size else 1, min(weights.values()))
        gains = []
        for node, weight in weights.items():
            if node not in self._expanded and self.tree.depths[node] < self._max_depth:
                # A draft call cannot add what a peek's guesses gain already, which is their weight beyond their price.
                chances = self._candidates[node][1][: None if self._branches else 1]
                covered = sum(max(weight * chance - threshold, 0) for chance in chances)
                gain = (weight - covered) * call.coverage - threshold
                if gain > 0:
                    gains.append((gain, node))
        gains = heapq.nlargest(max(_NODES_PER_CALL, size // 8), gains)
        if sum(gain for gain, _ in gains) * _LOOKAHEAD_BONUS <= call.cost:
            return []
        nodes = set()
        for _, node in gains:
            while node not in self._expanded:
                self._expanded.add(node)
                nodes.add(node)
                node = self.tree.parents[node]
        return [(node, min(size, _CHILDREN_PER_NODE)) for node in sorted(nodes)]

    def extend(self, node: int, tokens: Sequence[int], chances: Sequence[float]) -> None:
        if not self._branches and (computed := [t for t, n in self.tree.children[node].items() if n in self._expanded]):
            # The draft model has computed a child of this node, and may be unable to roll back.
            tokens, chances = computed, [dict(zip(tokens, chances, strict=True)).get(computed[0], 0.0)]
        self._candidates[node] = tokens, chances
        self._weights = {}

    def result(self) -> DraftTree:
        """Order the nodes depth first and heaviest first, so that the likeliest path need not move in the cache."""
        weights, result = self._best(), DraftTree(self.tree.tokens[0])
        children: dict[int, list[int]] = {node: [] for node in weights}
        for node in reversed(weights):
            if node:
                children[self.tree.parents[node]].append(node)
        stack = [(child, 0) for child in children[0]]
        while stack:
            node, parent = stack.pop()
            added = result.add(parent, self.tree.tokens[node])
            result.weights.append(weights[node])
            stack += [(child, added) for child in children[node]]
        return result

    def _best(self) -> dict[int, float]:
        if self._weights:
            return self._weights
        weights = {0: 1.0}
        queue: list[tuple[float, int, int]] = []  # An entry is (minus the weight, parent, rank among siblings).

        def push(parent: int, rank: int) -> None:
            if parent not in self._candidates:
                peek = self._peek if self.tree.depths[parent] < self._max_depth else None
                self._candidates[parent] = peek(parent) if peek else ((), ())
            chances = self._candidates[parent][1]
            if rank < len(chances):
                heapq.heappush(queue, (-weights[parent] * chances[rank], parent, rank))

        push(0, 0)
        for cost in self._row_costs:
            if not queue or -queue[0][0] <= cost:
                break
            minus_weight, parent, rank = heapq.heappop(queue)
            node = self.tree.add(parent, self._candidates[parent][0][rank])
            weights[node] = -minus_weight
            push(node, 0)
            if self._branches:
                push(parent, rank + 1)
        self._weights = weights
        return weights
