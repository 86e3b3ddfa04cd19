"""From the user's `draft`, `rule` and `tree` to a drafter, a verifier and a planner that work together."""

from typing import NamedTuple

from specrace.backends.base import Backend
from specrace.backends.model import Model
from specrace.config import EngineConfig
from specrace.errors import SpecraceError
from specrace.speculation.drafters.corpus import CorpusIndex, CorpusSource
from specrace.speculation.drafters.draft_model import DraftModel
from specrace.speculation.drafters.registry import NAMED_SOURCES, parse_draft
from specrace.speculation.drafters.source import DraftSource, SourceSetup
from specrace.speculation.drafters.tree_drafter import TreeDrafter
from specrace.speculation.drafters.user_drafter import Drafter, UserDrafterSource
from specrace.speculation.drafters.vocabulary_subset import WHOLE_FOR_MODELS, subset_for
from specrace.speculation.heads.head import Head
from specrace.speculation.planner.costs import CallCosts
from specrace.speculation.planner.planner import MeasuringPlanner, Planner
from specrace.speculation.rules.verifier import verifier_for
from specrace.speculation.tree import Shape
from specrace.speculation.trees.dynamic import DynamicShape
from specrace.speculation.trees.fixed import FixedShape, chain
from specrace.speculation.trees.optimal import Acceptance, optimal
from specrace.speculation.trees.shape_names import Optimal, shape_for


class LoadedModels(NamedTuple):
    """A target, and what the user's `draft` stands for."""

    target: Model
    draft_name: str = "none"
    draft_models: tuple[Backend, ...] = ()
    source_names: tuple[str, ...] = ()  # Keys of `NAMED_SOURCES`.
    user_drafter: Drafter | None = None
    heads: tuple[Head, ...] = ()
    corpora: tuple[CorpusIndex, ...] = ()

    @property
    def backends(self) -> list[Backend]:
        return [self.target.backend, *self.draft_models]

    @property
    def has_drafter(self) -> bool:
        return any([self.draft_models, self.heads, self.source_names, self.corpora]) or self.user_drafter is not None

    @property
    def takes_trees(self) -> bool:
        return all(backend.draft_support == "trees" for backend in self.backends)


class SpeculativeConfig:
    """Making one checks that the draft, the rule and the tree fit each other, which needs no model."""

    def __init__(self, config: EngineConfig) -> None:
        self.verifier, tree, self._reuse = verifier_for(config.rule), config.tree, config.reuse
        self._tree_name = f"tree {tree}" if isinstance(tree, str) else "the given tree"
        self._shape = None if isinstance(tree, str) and tree == "auto" else shape_for(tree)
        if conflict := self._conflict():
            raise SpecraceError(f"{self._tree_name} does not fit rule {self.verifier.name}: {conflict}")
        if len(parse_draft(config.draft)) > 1 and not self.verifier.is_drafter_invariant:
            raise SpecraceError(f"rule {self.verifier.name} takes guesses from only one source; use rule race")
        if config.acceptance is not None and not isinstance(self._shape, Optimal):
            raise SpecraceError(f"an acceptance distribution does nothing for {self._tree_name}; use tree optimal:K")
        self._acceptance = None if config.acceptance is None else Acceptance(config.acceptance, self.verifier.name)

    def make_drafter(self, models: LoadedModels, max_draft_length: float) -> TreeDrafter:
        """Draft models drop a text once it has `max_draft_length` tokens."""
        vocab_size = models.target.backend.vocab_size
        setup = SourceSetup(models.target, may_remember=self.verifier.is_drafter_invariant and self._reuse)
        sources: list[DraftSource] = [
            make(setup) for name in self._source_names(models) for make in NAMED_SOURCES[name]
        ]
        sources += [CorpusSource(index, setup) for index in models.corpora]
        # With a fixed tree every draft model runs in full, so that methods can be compared.
        may_skip = self.verifier.is_drafter_invariant and self._shape is None
        subset = subset_for(models.target, WHOLE_FOR_MODELS) if may_skip and models.draft_models else None
        sources += [
            DraftModel(backend, vocab_size, may_skip=may_skip, subset=subset) for backend in models.draft_models
        ]
        sources += [head.make_source(setup) for head in models.heads]
        if models.user_drafter is not None:
            sources.append(UserDrafterSource(models.user_drafter, models.target.backend, branches=models.takes_trees))
        return TreeDrafter(sources, self.verifier, vocab_size, max_draft_length)

    def make_planner(self, models: LoadedModels) -> Planner:
        shape, reason = self._shape, f"{self._tree_name.removeprefix('tree ')} was asked for"
        if not models.has_drafter:
            cannot_draft = models.target.backend.draft_support == "none"
            return Planner(None, models.target.why_no_trees if cannot_draft else "there is no drafter")
        if shape is not None and not models.takes_trees:
            shape = _as_chain(shape)
            reason += f", and a model here takes only chains ({models.target.why_no_trees or 'the draft'})"
        if isinstance(shape, Optimal):
            if self._acceptance is None:
                return Planner(None, reason)  # Each request brings the shape that was calibrated for it.
            shape = optimal(shape.size, self._acceptance.of(models.draft_name))
        if shape is not None:
            return Planner(shape, reason)
        if not self.verifier.is_drafter_invariant:
            return Planner(chain(4), "this rule keeps to chain:4, so that a seed repeats")
        return MeasuringPlanner(CallCosts(models.target.backend.relative_weight_reads), branches=models.takes_trees)

    def size_to_calibrate(self, models: LoadedModels) -> int:
        """Return K if the tree is `optimal:K` and its acceptance distribution must be measured, and otherwise 0."""
        is_needed = self._acceptance is None and models.has_drafter and models.takes_trees
        return self._shape.size if isinstance(self._shape, Optimal) and is_needed else 0

    def takes_predictions(self, models: LoadedModels) -> bool:
        cannot_draft = models.target.backend.draft_support == "none"  # The user knows, and can do nothing about it.
        return models.user_drafter is not None or "lookup" in self._source_names(models) or cannot_draft

    def _conflict(self) -> str | None:
        shape, verifier = self._shape, self.verifier
        if shape is None or verifier.is_drafter_invariant:
            return None
        if not isinstance(shape, FixedShape | Optimal):
            return "it prunes guesses, which would bias the output; use rule race, or a fixed shape such as chain:K"
        if verifier.chains_only and not (isinstance(shape, FixedShape) and shape.is_chain):
            return "it has branches, and the rule judges one chain as a whole; use chain:K"
        if verifier.with_replacement and isinstance(shape, Optimal):
            return "it is built from the ranks of distinct guesses, and the rule's guesses repeat; use a fan-out"
        return None

    def _source_names(self, models: LoadedModels) -> tuple[str, ...]:
        if not models.draft_models and not models.heads:
            return models.source_names
        if not self.verifier.is_drafter_invariant:  # The other rules take a single source.
            return ()
        # Lookup joins a draft model unasked. A fixed tree gets only the named sources, so that methods can be compared.
        return models.source_names or (("lookup",) if self._shape is None else ())


def _as_chain(shape: Shape | Optimal) -> Shape:
    if isinstance(shape, DynamicShape):
        return DynamicShape(shape.row_costs, branches=False)
    return chain(max(map(len, shape.nodes), default=0) if isinstance(shape, FixedShape) else shape.size)
