"""A request's grammar as a draft source. It removes illegal guesses, and the text that it dictates is a free guess."""

from collections.abc import Mapping

from specrace.sampling.grammar import Grammar, GrammarError
from specrace.speculation.drafters.source import DraftNode, LookupSource, RequestView
from specrace.speculation.planner.acceptance_model import Evidence, Feature

_IS_ONLY_LEGAL_TOKEN = Feature(6, 6, 0.5)
_SPELLS_FORCED_TEXT = Feature(1.5, 0.5, 0.7)  # Other tokens could spell the same text.


class GrammarSource(LookupSource):
    name = "grammar"
    features = _IS_ONLY_LEGAL_TOKEN, _SPELLS_FORCED_TEXT

    def open(self, request: RequestView, prefix: None) -> Grammar | None:
        grammar = request.sampling_state.grammar
        return None if grammar is None else grammar.for_drafting

    def is_private(self, state: Grammar, node: DraftNode, features: Mapping[Feature, float]) -> bool:
        return False

    def restrict(self, state: Grammar, node: DraftNode, evidence: Evidence) -> Evidence:
        try:
            legal, forced = state.filter_tokens(node.request.sampling_state.output, node.tree.path(node.id), evidence)
        except GrammarError:
            return {}  # If the text gets here, verification will say so.
        kept = {token: evidence[token] for token in legal}
        if forced is not None:
            feature = _IS_ONLY_LEGAL_TOKEN if forced.is_certain else _SPELLS_FORCED_TEXT
            kept.setdefault(forced.token, []).append((feature, 1))
        return kept
