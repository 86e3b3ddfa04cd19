"""How much to draft."""

from specrace.errors import SpecraceError
from specrace.rules.rule import Rule
from specrace.trees.dynamic import DynamicShape
from specrace.trees.fixed import chain
from specrace.trees.names import shape_named
from specrace.trees.shape import Shape

_CHEAP_ROWS = 12  # reading the weights hides the arithmetic of about this many rows


class Planner:
    def __init__(self, tree: str, rule: Rule) -> None:
        self._fixed: Shape | None = None
        if tree != "auto":
            self._fixed = shape_named(tree)
        elif not rule.keeps_text:
            self._fixed = chain(4)  # a shape that depended on the batch would change a seed's text
        if self._fixed is not None and self._fixed.adaptive and not rule.keeps_text:
            raise SpecraceError(f"tree {tree} prunes guesses, which would bias this rule; use rule race, or chain:K")

    def plan(self, num_requests: int) -> list[Shape]:
        return [self._fixed or DynamicShape(max(0, _CHEAP_ROWS // num_requests - 1))] * num_requests
