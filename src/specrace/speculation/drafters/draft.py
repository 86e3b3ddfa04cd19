"""One request's tree while it grows, with the evidence for each node's candidates."""

from collections.abc import Sequence
from typing import NamedTuple

from specrace.backends.base import Logits
from specrace.errors import NonFiniteLogitsError
from specrace.sampling.grammar import GrammarError
from specrace.speculation.drafters import clues
from specrace.speculation.drafters.draft_model import DraftModel
from specrace.speculation.drafters.drafter import Budget, DraftRequest
from specrace.speculation.drafters.forced import within_grammar
from specrace.speculation.drafters.lookup import RequestLookup, Spot
from specrace.speculation.planner.odds import Evidence, Odds
from specrace.speculation.rules.verifier import Candidates
from specrace.speculation.tree import Sample


class Judges(NamedTuple):
    """Lookup's evidence counts for less where the draft model has spoken, so each case has odds of its own."""

    without_model: Odds
    with_model: Odds


class Draft:
    def __init__(self, request: DraftRequest, budget: Budget, lookup: RequestLookup | None, judges: Judges) -> None:
        self.request = request
        grammar = request._draw.grammar
        self._draw = request._draw if grammar is None else request._draw._replace(grammar=grammar.scout)
        self.growth = budget._shape.grow(request.tokens[-1], budget.max_depth, self.peek if lookup else None)
        self._weighs = budget._shape.adaptive or lookup is not None
        self._lookup = lookup
        self._judges = judges
        self._spots: dict[int, Spot] = {0: lookup.catch_up(request.tokens)} if lookup else {}
        self._looked_up: dict[int, Evidence] = {}
        self._merged: dict[int, Evidence] = {}
        self._model_tokens: dict[int, list[int]] = {}

    def peek(self, node: int) -> tuple[list[int], list[float]]:
        """A node's candidates by lookup alone."""
        return self._judges.without_model.rank(self._look_up(node))

    def expand_by_lookup(self, wanted: Sequence[tuple[int, int]]) -> None:
        for node, count in wanted:
            tokens, chances = self.peek(node)
            self.growth.extend(node, tokens[:count], chances[:count])

    def expand_by_model(self, wanted: Sequence[tuple[int, int]], logits: Logits) -> None:
        tree = self.growth.tree
        for row, (node, count) in enumerate(wanted):
            if (candidates := self._candidates(logits, row, node, count)) is None:
                continue
            tokens, chances, distribution = candidates
            if distribution is not None:
                tree._samples[node] = Sample(tokens, distribution)
            if self._weighs:
                self._model_tokens[node] = tokens
                self._merged[node] = _merged(self._look_up(node), tokens, chances)
                tokens, chances = self._judges.with_model.rank(self._merged[node])
            self.growth.extend(node, tokens[:count], chances[:count])

    def learn(self, text: Sequence[int], model: DraftModel | None) -> None:
        """Judge the candidates along the path that the text took, whether or not they were verified."""
        node: int | None = 0
        for token in text[len(self.request.tokens) :]:
            if node is None:
                break
            self._judges.without_model.learn(self._looked_up.get(node, {}), token)
            if model is not None and node in self._merged:
                self._judges.with_model.learn(self._merged[node], token)
                model.note_outcome(hit=token in self._model_tokens[node][:2])
            node = self.growth.tree.children[node].get(token)

    def _candidates(self, logits: Logits, row: int, node: int, count: int) -> Candidates | None:
        """None where a grammar leaves the draft model nothing to say."""
        draw = self._draw.after(self.growth.tree.path(node))
        try:
            if draw.grammar is not None and not draw.grammar.is_open(draw.output, draw.path):
                return None
            return self.request._verifier.candidates(logits, row, draw, node, count, scored=self._weighs)
        except GrammarError:
            return None
        except NonFiniteLogitsError:
            if draw.grammar is None:
                raise
            logits.top_k(row, 1)  # raises if the model is damaged; otherwise it only lacks the allowed tokens
            return None

    def _look_up(self, node: int) -> Evidence:
        if self._lookup is None:
            return {}
        if node not in self._looked_up:
            if node:
                tree = self.growth.tree
                self._spots[node] = self._lookup.after(self._spots[tree.parents[node]], tree.tokens[node])
            evidence = self._lookup.evidence(self._spots[node], self._draw)
            if self._draw.grammar is not None:
                evidence = within_grammar(evidence, self._draw.after(self.growth.tree.path(node)))
            self._looked_up[node] = evidence
        return self._looked_up[node]


def _merged(looked_up: Evidence, tokens: Sequence[int], chances: Sequence[float]) -> Evidence:
    evidence = dict(looked_up)
    for token, lead in zip(tokens, clues.leads(chances), strict=True):
        others = [clue for clue in evidence.get(token, ()) if clue[0] != clues.STRAY]
        evidence[token] = [*others, (clues.MODEL, 1), (clues.MODEL_LEAD, lead)]
    return evidence
