"""From the user's `draft`, `rule` and `tree` to the drafter and the planner that work together."""

import math
from dataclasses import replace

from specrace.engine.calibration import Calibration
from specrace.engine.loading import Pair
from specrace.engine.step import Loop
from specrace.errors import SpecraceError
from specrace.speculation.drafters.custom import CustomDrafter
from specrace.speculation.drafters.draft_model import DraftModel
from specrace.speculation.drafters.drafter import Drafter
from specrace.speculation.drafters.lookup import Lookup
from specrace.speculation.drafters.merged import MergedDrafter
from specrace.speculation.planner.planner import FixedPlanner, MeasuringPlanner, Planner
from specrace.speculation.rules.rule_names import verifier_for
from specrace.speculation.trees.acceptance_files import Acceptance
from specrace.speculation.trees.dynamic import DynamicShape
from specrace.speculation.trees.fixed import FixedShape, chain
from specrace.speculation.trees.optimal import optimal
from specrace.speculation.trees.shape import Shape
from specrace.speculation.trees.shape_names import Optimal, shape_for
from specrace.utils.checks import check_bool


class Strategy:
    """A rule and a tree that fit each other. It can be checked before any model is loaded."""

    def __init__(
        self, rule: object = "race", tree: object = "auto", acceptance: object = None, *, reuse: object = True
    ) -> None:
        self._reuses = check_bool("reuse", reuse)
        self.verifier = verifier_for(rule)
        self._tree = f"tree {tree}" if isinstance(tree, str) else "the given tree"
        self._shape = None if isinstance(tree, str) and tree == "auto" else shape_for(tree)
        if misfit := self._misfit():
            raise SpecraceError(f"{self._tree} does not fit rule {self.verifier.name}: {misfit}")
        if acceptance is not None and not isinstance(self._shape, Optimal):
            raise SpecraceError(f"an acceptance distribution does nothing for {self._tree}; use tree optimal:K")
        self._acceptance = None if acceptance is None else Acceptance(acceptance, self.verifier.name)

    def loop(self, pair: Pair, max_draft_length: float = math.inf) -> Loop:
        """The draft model drops a text once that has `max_draft_length` tokens."""
        return self._loop(pair, self._planner(pair), max_draft_length)

    def calibration(self, pair: Pair) -> Calibration | None:
        """The source of each request's shape, if that depends on its settings."""
        needs_one = self._acceptance is None and self._has_drafter(pair)
        if not isinstance(self._shape, Optimal) or not self._shape.size or not needs_one or not _takes_trees(pair):
            return None
        return Calibration(self._shape.size, pair.target, lambda shape: self._loop(pair, FixedPlanner(shape, "")))

    def takes_predictions(self, pair: Pair) -> bool:
        is_bound = pair.target.backend.drafts == "none"  # the user has been told, and can do nothing about it
        return isinstance(pair.draft, Drafter) or self._uses_lookup(pair) or is_bound

    def _misfit(self) -> str | None:
        shape, verifier = self._shape, self.verifier
        if shape is None or verifier.keeps_text:
            return None
        if not isinstance(shape, FixedShape | Optimal):
            return "it prunes guesses, which would bias the output; use rule race, or a fixed shape such as chain:K"
        if verifier.chains_only and not (isinstance(shape, FixedShape) and shape.is_chain):
            return "it has branches, and the rule judges one chain as a whole; use chain:K"
        if verifier.with_replacement and isinstance(shape, Optimal):
            return "it is built from the ranks of distinct guesses, and the rule's guesses repeat; use a fan-out"
        return None

    def _loop(self, pair: Pair, planner: Planner, max_draft_length: float = math.inf) -> Loop:
        drafter = self._drafter(pair, max_draft_length)
        return Loop(pair.target.backend, drafter, self.verifier, planner, reuses=self._reuses)

    def _has_drafter(self, pair: Pair) -> bool:
        return pair.draft is not None or pair.wants_lookup

    def _uses_lookup(self, pair: Pair) -> bool:
        if pair.draft is None:
            return pair.wants_lookup
        # A named model with a named tree is somebody's experiment, and the other rules take a single drafter.
        return self.verifier.keeps_text and (pair.wants_lookup or self._shape is None)

    def _drafter(self, pair: Pair, max_draft_length: float) -> Drafter | None:
        vocab_size = pair.target.backend.vocab_size
        if isinstance(pair.draft, Drafter):
            return CustomDrafter(pair.draft, vocab_size, branches=_takes_trees(pair))
        model = None if pair.draft is None else DraftModel(pair.draft, vocab_size, reuses=self._reuses)
        lookup = Lookup(remembers=self.verifier.keeps_text and self._reuses) if self._uses_lookup(pair) else None
        return MergedDrafter(model, lookup, max_draft_length) if model or lookup else None

    def _planner(self, pair: Pair) -> Planner:
        shape, reason = self._shape, f"{self._tree.removeprefix('tree ')} was asked for"
        if not self._has_drafter(pair):
            is_bound = pair.target.backend.drafts == "none"
            return FixedPlanner(None, pair.target.limitation if is_bound else "there is no drafter")
        if shape is not None and not _takes_trees(pair):
            shape = _as_chain(shape)
            reason += f", and a model here takes only chains ({pair.target.limitation or 'the draft'})"
        if isinstance(shape, Optimal):
            if self._acceptance is None:
                return FixedPlanner(None, reason)  # each request brings its calibrated shape
            shape = optimal(shape.size, self._acceptance.of(pair.draft_name))
        if shape is not None:
            return FixedPlanner(shape, reason)
        if not self.verifier.keeps_text:
            return FixedPlanner(chain(4), "this rule keeps to chain:4, so that a seed repeats")
        return MeasuringPlanner(branches=_takes_trees(pair))


def _takes_trees(pair: Pair) -> bool:
    return all(backend.drafts == "trees" for backend in pair.backends)


def _as_chain(shape: Shape | Optimal) -> Shape:
    if isinstance(shape, DynamicShape):
        return replace(shape, branches=False)
    return chain(max(map(len, shape.nodes), default=0) if isinstance(shape, FixedShape) else shape.size)
