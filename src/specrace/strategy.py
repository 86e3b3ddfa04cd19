"""From the user's `draft`, `rule` and `tree` to the drafter and the planner that work together."""

from specrace.checks import one_of
from specrace.drafters.custom import CustomDrafter
from specrace.drafters.drafter import Drafter
from specrace.drafters.lookup import Lookup
from specrace.drafters.merged import MergedDrafter
from specrace.drafters.model import DraftModel
from specrace.errors import SpecraceError
from specrace.loop import Loop
from specrace.pairing import Pair
from specrace.planner.planner import FixedPlanner, MeasuringPlanner, Planner
from specrace.rules.race import Race
from specrace.rules.rejection import Rejection
from specrace.rules.rule import Rule
from specrace.trees.fixed import chain
from specrace.trees.names import shape_named

_RULES: dict[str, Rule] = {"race": Race(), "rejection": Rejection()}


def rule_named(name: object) -> Rule:
    return _RULES[one_of("rule", name, _RULES)]


class Strategy:
    """A rule and a tree that fit each other. It can be checked before any model is loaded."""

    def __init__(self, rule: Rule, tree: str) -> None:
        self._rule = rule
        self._tree = tree
        self._shape = None if tree == "auto" else shape_named(tree)
        if self._shape is not None and self._shape.adaptive and not rule.keeps_text:
            raise SpecraceError(f"tree {tree} prunes guesses, which would bias this rule; use rule race, or chain:K")

    def loop(self, pair: Pair) -> Loop:
        drafter = self._drafter(pair)
        planner = FixedPlanner(None, "there is no drafter") if drafter is None else self._planner()
        return Loop(pair.target.backend, drafter, self._rule, planner)

    def takes_predictions(self, pair: Pair) -> bool:
        return isinstance(pair.draft, Drafter) or self._uses_lookup(pair)

    def _uses_lookup(self, pair: Pair) -> bool:
        if pair.draft is None:
            return pair.wants_lookup
        # A named model with a named tree is somebody's experiment, and rejection takes a single drafter.
        return self._rule.keeps_text and (pair.wants_lookup or self._shape is None)

    def _drafter(self, pair: Pair) -> Drafter | None:
        vocab_size = pair.target.backend.vocab_size
        if isinstance(pair.draft, Drafter):
            return CustomDrafter(pair.draft, vocab_size)
        model = None if pair.draft is None else DraftModel(pair.draft, vocab_size)
        lookup = Lookup(remembers=self._rule.keeps_text) if self._uses_lookup(pair) else None
        return MergedDrafter(model, lookup) if model or lookup else None

    def _planner(self) -> Planner:
        if self._shape is not None:
            return FixedPlanner(self._shape, f"{self._tree} was asked for")
        if not self._rule.keeps_text:
            return FixedPlanner(chain(4), "this rule keeps to chain:4, so that a seed repeats")
        return MeasuringPlanner()
