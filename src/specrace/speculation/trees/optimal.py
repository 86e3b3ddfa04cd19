"""The fixed tree that gives the most tokens per target call (Kobus & Gündüz 2025, Algorithm 3).

The acceptance distribution R gives the chance that the output is the draft's first candidate, its second, and so on. If
ranks are independent, a node is reached with the product of R along its path, and a round gives one token plus the sum
of those weights. `acceptance` lists the first values of R; later ranks are never drafted.
"""

import heapq
import itertools
import math
from collections.abc import Sequence

import numpy as np

from specrace.speculation.trees.fixed import FixedShape, Ranks


def expected_tokens(shape: FixedShape, acceptance: Sequence[float]) -> float:
    """Return the expected number of tokens per target call."""
    return 1 + sum(node_weight(node, acceptance) for node in shape.nodes)


def node_weight(node: Ranks, acceptance: Sequence[float]) -> float:
    return math.prod(acceptance[rank - 1] if rank <= len(acceptance) else 0.0 for rank in node)


def optimal(size: int, acceptance: Sequence[float]) -> FixedShape:
    decreases = all(earlier >= later for earlier, later in itertools.pairwise(acceptance))
    return by_priority_queue(size, acceptance) if decreases else by_subtree_sizes(size, acceptance)


def by_priority_queue(size: int, acceptance: Sequence[float]) -> FixedShape:
    """Add the heaviest node again and again. It is optimal if no node outweighs its earlier sibling."""
    queue: list[tuple[float, Ranks]] = [(-acceptance[0], (1,))]
    nodes = []
    for _ in range(size):
        _, node = heapq.heappop(queue)
        nodes.append(node)
        for successor in (*node, 1), (*node[:-1], node[-1] + 1):  # These are its first child and next sibling.
            if successor[-1] <= len(acceptance):
                heapq.heappush(queue, (-node_weight(successor, acceptance), successor))
    return FixedShape(nodes)


def by_subtree_sizes(size: int, acceptance: Sequence[float]) -> FixedShape:
    """Use dynamic programming, as Sequoia does (Chen et al. 2024), since a light sibling may hide a heavy one."""
    chances = np.array(acceptance[:size])
    # best[j, n]: the most weight that n nodes can have as a root's children of rank above j, and their descendants.
    best = np.zeros((len(chances) + 1, size + 1))
    best[-1, 1:] = -np.inf
    below = np.zeros(best.shape, int)  # This many of the n then go under the first of those children.
    for count in range(1, size + 1):
        splits = chances[:, None] * (1 + best[0, :count]) + best[1:, :count][:, ::-1]
        best[:-1, count], below[:-1, count] = splits.max(axis=1), splits.argmax(axis=1)

    nodes: list[Ranks] = []
    pending: list[tuple[Ranks, int]] = [((1,), size)]
    while pending:
        node, count = pending.pop()
        if count:
            nodes.append(node)
            num_below = int(below[node[-1] - 1, count])
            pending += ((*node[:-1], node[-1] + 1), count - 1 - num_below), ((*node, 1), num_below)
    return FixedShape(nodes)
