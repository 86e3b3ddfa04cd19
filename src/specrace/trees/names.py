"""Shapes by the names that users give them."""

import re
from collections.abc import Callable

from specrace.checks import refusal
from specrace.trees.dynamic import dynamic
from specrace.trees.fixed import batch, chain
from specrace.trees.shape import Shape

MAX_TREE_SIZE = 255
_SHAPES: dict[str, Callable[[int], Shape]] = {"chain": chain, "batch": batch, "dynamic": dynamic}


def shape_named(name: object) -> Shape:
    match = re.fullmatch(r"([a-z]+):([0-9]{1,9})", name) if isinstance(name, str) else None
    if match is None or match[1] not in _SHAPES or int(match[2]) > MAX_TREE_SIZE:
        forms = ", ".join(f"{kind}:K" for kind in _SHAPES)
        raise refusal("tree", name, f"auto or one of {forms}, with K from 0 to {MAX_TREE_SIZE}")
    return _SHAPES[match[1]](int(match[2]))
