"""Shapes as users write them: by name, or as a list of nodes."""

import itertools
import operator
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from specrace.errors import SpecraceError
from specrace.speculation.tree import Shape
from specrace.speculation.trees.dynamic import dynamic
from specrace.speculation.trees.fixed import FixedShape, Ranks, batch, chain, fanout
from specrace.utils.checks import check_int, invalid_value

MAX_TREE_SIZE = 255


class Optimal(NamedTuple):
    """Stands for `optimal:K` until its acceptance distribution is known."""

    size: int


_BY_SIZE: dict[str, Callable[[int], Shape | Optimal]] = {
    "chain": chain,
    "batch": batch,
    "dynamic": dynamic,
    "optimal": Optimal,
}


def shape_for(tree: object) -> Shape | Optimal:
    if isinstance(tree, list | tuple):
        return _of_nodes(tree)
    name = tree if isinstance(tree, str) else ""
    if (match := re.fullmatch(r"([a-z]+):([0-9]{1,9})", name)) and match[1] in _BY_SIZE:
        if int(match[2]) <= MAX_TREE_SIZE:
            return _BY_SIZE[match[1]](int(match[2]))
    elif match := re.fullmatch(r"fanout:((?:[1-9][0-9]{0,8}x){0,254}[1-9][0-9]{0,8})", name):
        widths = [int(width) for width in match[1].split("x")]
        if sum(itertools.accumulate(widths, operator.mul)) > MAX_TREE_SIZE:
            raise invalid_value("tree", name, f"a fan-out with at most {MAX_TREE_SIZE} guesses in all")
        return fanout(widths)
    forms = ", ".join(f"{kind}:K" for kind in _BY_SIZE)
    raise invalid_value(
        "tree", tree, f"auto, a fan-out such as fanout:4x2x2, or {forms}, with K from 0 to {MAX_TREE_SIZE}"
    )


def _of_nodes(given: Iterable[object]) -> FixedShape:
    nodes: dict[Ranks, None] = {}
    for node in given:
        if not isinstance(node, list | tuple) or not node:
            raise invalid_value("a node of the tree", node, "its ranks from the root, such as (2, 1)")
        nodes[tuple(check_int("a rank in the tree", rank, 1) for rank in node)] = None
    if len(nodes) > MAX_TREE_SIZE:
        raise SpecraceError(f"the tree has {len(nodes)} nodes; use at most {MAX_TREE_SIZE}")
    for node in nodes:
        needed, relation = ((*node[:-1], node[-1] - 1), "earlier sibling") if node[-1] > 1 else (node[:-1], "parent")
        if needed and needed not in nodes:
            raise SpecraceError(f"the tree has node {node} but not its {relation} {needed}; add that too")
    return FixedShape(nodes)
