"""Expands a frontier for a head that computes each node from its parent's state."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from specrace.backends.head_kit import Rows
from specrace.speculation.drafters.source import Frontier

MAX_DEPTH = 8  # Heads are trained for about this many steps, and a longer copy is better left to lookup.


class Level(NamedTuple):
    """Nodes of one tree that can be computed together, because their parents have been."""

    frontier: Frontier
    nodes: list[int]

    @property
    def tokens(self) -> list[int]:
        return [self.frontier.tree.tokens[node] for node in self.nodes]

    @property
    def parents(self) -> list[int]:
        return [self.frontier.tree.parents[node] for node in self.nodes]


def rows_within_depth(frontier: Frontier) -> list[int | None]:
    rows = itertools.count()
    return [next(rows) if frontier.tree.depths[node] < MAX_DEPTH else None for node in frontier.nodes]


def last_states(frontiers: Sequence[Frontier], step: Callable[[list[Level]], tuple[Rows, Rows]]) -> list[list[Rows]]:
    """Return, for the nodes of each frontier that are not too deep, the states from which their logits follow.

    For each node, `step` returns that state, and the one that the node's children get through `by_node`. Where lookup
    has guessed ahead, a frontier holds both a node and its child, and so takes several steps.
    """
    states: dict[tuple[int, int], Rows] = {}
    for frontier in frontiers:
        if frontier.nodes[0] == 0:
            frontier.state.by_node.clear()
    while levels := [Level(frontier, nodes) for frontier in frontiers if (nodes := _ready(frontier))]:
        own, passed = step(levels)
        for row, (state, node) in enumerate((each.frontier.state, node) for each in levels for node in each.nodes):
            states[id(state), node], state.by_node[node] = own[row : row + 1], passed[row : row + 1]
    return [[states[key] for node in each.nodes if (key := (id(each.state), node)) in states] for each in frontiers]


def _ready(frontier: Frontier) -> list[int]:
    done, tree = frontier.state.by_node, frontier.tree
    wanted = [node for node in frontier.nodes if node not in done and tree.depths[node] < MAX_DEPTH]
    return [node for node in wanted if node == 0 or tree.parents[node] in done]
