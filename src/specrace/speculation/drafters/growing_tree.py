"""One request's tree while it is drafted, with the evidence for each node's candidates."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrace.backends.base import Logits
from specrace.errors import NonFiniteLogitsError
from specrace.sampling.grammar import GrammarError
from specrace.speculation.drafters.source import (
    SUFFIX_TOKENS,
    DraftNode,
    LookupSource,
    ModelSource,
    RequestView,
    SourceStates,
    centred_noise,
)
from specrace.speculation.planner.acceptance_model import AcceptanceModel, Evidence, Feature, log_odds
from specrace.speculation.rules.verifier import Candidates, Verifier
from specrace.speculation.tree import Sample
from specrace.speculation.trees.builder import Shape

NO_MODEL_PROPOSES = Feature(-1.1, -2.6, 0.7)
_FAVOURITES = 2  # A draft model's first candidates are its favourites.


class TreeRequest(NamedTuple):
    """What the engine asks the drafter for."""

    request: RequestView
    states: SourceStates
    shape: Shape
    max_depth: int


class AcceptanceModels(NamedTuple):
    """Nodes that a draft model has expanded have other evidence than the rest, so each kind has its own model."""

    lookup_only: AcceptanceModel
    beside_model: AcceptanceModel


class Expansion(NamedTuple):
    """One model's answer for a frontier."""

    logits: Logits
    rows: Sequence[int | None]  # This has each node's row, if it has one.


class GrowingTree:
    def __init__(self, wanted: TreeRequest, verifier: Verifier, acceptance: AcceptanceModels, vocab_size: int) -> None:
        self.request, self.states = wanted.request, wanted.states
        self._lookups = [(source, state) for source, state in self.states.items() if isinstance(source, LookupSource)]
        self.builder = wanted.shape.builder(
            self.request.tokens[-1], wanted.max_depth, self._peek if self._lookups else None
        )
        self._needs_chances = wanted.shape.adaptive or len(self.states) > 1
        self._verifier = verifier
        self._acceptance = acceptance
        self._vocab_size = vocab_size
        state = self.request.sampling_state
        self._sampling_state = state if state.grammar is None else state._replace(grammar=state.grammar.for_drafting)
        # Each of these maps a node to what is known about it.
        self._suffixes: dict[int, tuple[int, ...]] = {}
        self._lookup_evidence: dict[int, Evidence] = {}
        self._all_evidence: dict[int, Evidence] = {}
        self._drawn: dict[int, dict[ModelSource, Candidates]] = {}
        self._draft_logits: dict[int | None, NDArray[np.float32]] = {}

    def extend_by_lookup(self, frontier: Sequence[tuple[int, int]]) -> None:
        for node, count in frontier:
            tokens, chances = self._peek(node)
            self.builder.extend(node, tokens[:count], chances[:count])

    def extend_by_models(self, frontier: Sequence[tuple[int, int]], expanded: dict[ModelSource, Expansion]) -> None:
        for index, (node, count) in enumerate(frontier):
            drawn = {
                model: found
                for model, (logits, rows) in expanded.items()
                if (row := rows[index]) is not None and (found := self._candidates(logits, row, node, count))
            }
            if not drawn:
                continue
            self._drawn[node] = drawn
            tokens, chances, distribution = next(iter(drawn.values()))
            if distribution is not None:
                self.builder.tree._samples[node] = Sample(tokens, distribution)
            if self._needs_chances:
                self._all_evidence[node] = self._merged(node)
                tokens, chances = self._acceptance.beside_model.rank(self._all_evidence[node])
            self.builder.extend(node, tokens[:count], chances[:count])

    def learn(self, new_tokens: Sequence[int]) -> Iterator[bool]:
        """Train the acceptance models along the path that the text took, whether or not its nodes were verified.

        For each node on it that the draft models expanded, yield whether their favourites included the right token.
        """
        for node, token in self.builder.tree._walk(new_tokens):
            self._acceptance.lookup_only.learn(self._lookup_evidence.get(node, {}), token)
            if node in self._all_evidence:
                self._acceptance.beside_model.learn(self._all_evidence[node], token)
                yield any(token in each.tokens[:_FAVOURITES] for each in self._drawn[node].values())

    def source_of(self, path: Sequence[int]) -> str:
        """Attribute the last guess of a path: to a citation, or else to the source whose evidence weighed most."""
        node, token = self.builder.tree._find(path[:-1]), path[-1]
        assert node is not None
        if node in self._drawn and node not in self._all_evidence:
            return next(iter(self._drawn[node])).name
        acceptance = self._acceptance.beside_model if node in self._drawn else self._acceptance.lookup_only
        evidence = self._all_evidence.get(node) or self._lookup_evidence[node]
        shares = {source: [pair for pair in evidence[token] if pair[0] in source.features] for source in self.states}
        sources = sorted(filter(shares.get, shares), key=lambda source: -acceptance.score(shares[source]))
        for source in (each for each in sources if isinstance(each, LookupSource)):
            if (origin := source.origin(self.states[source], self._draft_node(node), token)) != source.name:
                return origin
        return sources[0].name if sources else LookupSource.name

    def is_private(self, path: Sequence[int]) -> bool:
        """Say whether the last guess of a path may come from another client or from a file, and not from a model."""
        node, token = self.builder.tree._find(path[:-1]), path[-1]
        assert node is not None
        if any(token in candidates.tokens[:_FAVOURITES] for candidates in self._drawn.get(node, {}).values()):
            return False
        features = dict(self._lookup_evidence.get(node, {}).get(token, ()))
        suggesting = [(source, state) for source, state in self._lookups if features.keys() & source.features]
        return any(source.is_private(state, self._draft_node(node), features) for source, state in suggesting)

    def draft_logits(self, path: Sequence[int]) -> NDArray[np.float32] | None:
        """Return the draft model's logits after a path, if it has expanded that node and the rule had them kept."""
        return self._draft_logits.get(self.builder.tree._find(path))

    def _peek(self, node: int) -> tuple[list[int], list[float]]:
        return self._acceptance.lookup_only.rank(self._look_up(node))

    def _candidates(self, logits: Logits, row: int, node: int, count: int) -> Candidates | None:
        """Return None where a grammar leaves the draft model nothing to say."""
        if self._verifier.reads_draft_logits:
            self._draft_logits[node] = logits.row(row).copy()
        state = self._sampling_state.after(self.builder.tree.path(node))
        try:
            if state.grammar is not None and not state.grammar.is_open(state.output, state.path):
                return None
            return self._verifier.candidates(logits, row, state, node, count, with_chances=self._needs_chances)
        except GrammarError:
            return None
        except NonFiniteLogitsError:
            if state.grammar is None:
                raise
            logits.top_k(row, 1)  # This raises if the model is damaged. Otherwise it only lacks the allowed tokens.
            return None

    def _look_up(self, node: int) -> Evidence:
        if self._lookups and node not in self._lookup_evidence:
            tree, evidence = self.builder.tree, Evidence()
            text = (*self._suffixes[tree.parents[node]], tree.tokens[node]) if node else self.request.tokens
            self._suffixes[node] = text[-SUFFIX_TOKENS:]
            draft_node = self._draft_node(node)
            for source, state in self._lookups:
                source.suggest(state, draft_node, evidence)
            for token, features in list(evidence.items()):
                features.append((NO_MODEL_PROPOSES, 1))
                if not 0 <= token < self._vocab_size:
                    del evidence[token]
            for source, state in self._lookups:
                evidence = source.restrict(state, draft_node, evidence)
            self._lookup_evidence[node] = evidence
        return self._lookup_evidence.get(node, {})

    def _draft_node(self, node: int) -> DraftNode:
        return DraftNode(self.request, self.builder.tree, node, self._suffixes[node])

    def _merged(self, node: int) -> Evidence:
        evidence = dict(self._look_up(node))
        for model, candidates in self._drawn[node].items():
            for token, score in zip(candidates.tokens, log_odds(candidates.chances), strict=True):
                others = [pair for pair in evidence.get(token, ()) if pair[0] is not NO_MODEL_PROPOSES]
                evidence[token] = [*others, (model.proposes, 1), (model.log_odds, score)]
            for token, luck in centred_noise(self.request, self.builder.tree.depths[node], candidates.tokens).items():
                evidence[token].append((model.noise, luck))
        return evidence
