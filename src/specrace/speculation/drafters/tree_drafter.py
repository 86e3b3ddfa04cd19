"""The engine's drafter, which runs a list of draft sources and merges their guesses into one tree per request.

Lookup sources cost next to nothing, so a dynamic tree consults them at every node. Each call of the model sources then
expands the nodes that the trees of all requests still want. A long copy leaves none wanted, and where lookup has
guessed a few tokens ahead, one call checks and continues them all.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrace.backends.base import Logits
from specrace.backends.token_cache import PREFILL_CHUNK_TOKENS
from specrace.errors import NonFiniteLogitsError
from specrace.sampling.grammar import GrammarError
from specrace.speculation.drafters.source import (
    SUFFIX_TOKENS,
    DraftNode,
    DraftSource,
    Frontier,
    LookupSource,
    ModelSource,
    RequestView,
    SourceStates,
    TargetStep,
    TreeRequest,
)
from specrace.speculation.planner.acceptance_model import AcceptanceModel, Evidence, Feature, log_odds
from specrace.speculation.planner.costs import DraftCosts
from specrace.speculation.rules.verifier import Candidates, Verifier
from specrace.speculation.tree import DraftCall, DraftTree, Sample, TreeBuilder
from specrace.speculation.trees.fixed import GivenBuilder

NO_MODEL_PROPOSES = Feature(-1.1, -2.6, 0.7)
_FAVOURITES = 2  # A draft model's first candidates are its favourites.
_log = logging.getLogger("specrace")
_NO_CALL = DraftCall(coverage=0, cost=0)  # A dynamic tree has seen all that lookup knows, and a fixed one ignores this.
_MAX_UNCOMPUTED = 24  # A request's first draft call takes along up to this many tokens, in place of a prefill call.


class AcceptanceModels(NamedTuple):
    """Nodes that a draft model has expanded have other evidence than the rest, so each kind has its own model."""

    lookup_only: AcceptanceModel
    beside_model: AcceptanceModel


class Expansion(NamedTuple):
    """One model's answer for a frontier."""

    logits: Logits
    rows: Sequence[int | None]  # Each node's row, if it has one.


class GrowingTree:
    """One request's tree while it is drafted, with the evidence for each node's candidates."""

    def __init__(self, wanted: TreeRequest, verifier: Verifier, acceptance: AcceptanceModels, vocab_size: int) -> None:
        self.request, self.states = wanted.request, wanted.states
        self._lookups = [(source, state) for source, state in self.states.items() if isinstance(source, LookupSource)]
        self.builder = self._builder_for(wanted)
        self.tree = self.builder.tree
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
                self.tree.samples[node] = Sample(tokens, distribution)
            if self._needs_chances:
                self._all_evidence[node] = self._merged(node)
                tokens, chances = self._acceptance.beside_model.rank(self._all_evidence[node])
            self.builder.extend(node, tokens[:count], chances[:count])

    def finish(self) -> DraftTree:
        """Return the tree to verify."""
        result = self.builder.result()
        del self.builder  # The builder refers back to `_peek`, and that cycle would keep the models in memory.
        return result

    def learn(self, new_tokens: Sequence[int]) -> Iterator[bool]:
        """Train the acceptance models along the path that the text took, whether or not its nodes were verified.

        For each node on it that the draft models expanded, yield whether their favourites included the right token.
        """
        for node, token in self.tree.walk(new_tokens):
            self._acceptance.lookup_only.learn(self._lookup_evidence.get(node, {}), token)
            if node in self._all_evidence:
                self._acceptance.beside_model.learn(self._all_evidence[node], token)
                yield any(token in drawn.tokens[:_FAVOURITES] for drawn in self._drawn[node].values())

    def source_of(self, path: Sequence[int]) -> str:
        """Attribute the last guess of a path: to a citation, or else to the source whose evidence weighed most."""
        node, token = self.tree.find(path[:-1]), path[-1]
        assert node is not None
        if node in self._drawn and node not in self._all_evidence:
            return next(iter(self._drawn[node])).name
        acceptance = self._acceptance.beside_model if node in self._drawn else self._acceptance.lookup_only
        evidence = self._all_evidence.get(node) or self._lookup_evidence[node]
        shares = {source: [pair for pair in evidence[token] if pair[0] in source.features] for source in self.states}
        sources = sorted(filter(shares.get, shares), key=lambda source: -acceptance.score(shares[source]))
        for source in (source for source in sources if isinstance(source, LookupSource)):
            if (origin := source.origin(self.states[source], self._draft_node(node), token)) != source.name:
                return origin
        return sources[0].name if sources else LookupSource.name

    def is_private(self, path: Sequence[int]) -> bool:
        """Say whether the last guess of a path may come from another client or from a file, and not from a model."""
        node, token = self.tree.find(path[:-1]), path[-1]
        assert node is not None
        if any(token in candidates.tokens[:_FAVOURITES] for candidates in self._drawn.get(node, {}).values()):
            return False
        features = dict(self._lookup_evidence.get(node, {}).get(token, ()))
        suggesting = [(source, state) for source, state in self._lookups if features.keys() & source.features]
        return any(source.is_private(state, self._draft_node(node), features) for source, state in suggesting)

    def draft_logits(self, path: Sequence[int]) -> NDArray[np.float32] | None:
        """Return the draft model's logits after a path, if it has expanded that node and the rule had them kept."""
        return self._draft_logits.get(self.tree.find(path))

    def _builder_for(self, wanted: TreeRequest) -> TreeBuilder:
        """A source that works alone may choose the shape."""
        for source, state in self._lookups:
            if len(self.states) == 1 and (tree := source.own_tree(state)) is not None:
                return GivenBuilder(tree, self._peek)
        return wanted.shape.builder(self.request.tokens[-1], wanted.max_depth, self._peek if self._lookups else None)

    def _peek(self, node: int) -> tuple[list[int], list[float]]:
        return self._acceptance.lookup_only.rank(self._look_up(node))

    def _candidates(self, logits: Logits, row: int, node: int, count: int) -> Candidates | None:
        """Return None where a grammar leaves the draft model nothing to say."""
        if self._verifier.reads_draft_logits:
            self._draft_logits[node] = logits.row(row).copy()
        state = self._sampling_state.after(self.tree.path(node))
        try:
            if state.grammar is not None and not state.grammar.is_open(state.output, state.path):
                return None
            return self._verifier.candidates(logits, row, state, node, count, with_chances=self._needs_chances)
        except GrammarError:
            return None
        except NonFiniteLogitsError:
            if state.grammar is None:
                raise
            logits.top_k(row, 1)  # A damaged model raises again. A sound one only lacks the allowed tokens.
            return None

    def _look_up(self, node: int) -> Evidence:
        if self._lookups and node not in self._lookup_evidence:
            tree, evidence = self.tree, Evidence()
            text = (*self._suffixes[tree.parents[node]], tree.tokens[node]) if node else self.request.tokens
            self._suffixes[node] = text[-SUFFIX_TOKENS:]
            draft_node = self._draft_node(node)
            for source, state in self._lookups:
                source.suggest(state, draft_node, evidence)
            for token, features in list(evidence.items()):
                if not isinstance(self.builder, GivenBuilder):  # A source's own tree is taken at its word.
                    features.append((NO_MODEL_PROPOSES, 1))
                if not 0 <= token < self._vocab_size:
                    del evidence[token]
            for source, state in self._lookups:
                evidence = source.restrict(state, draft_node, evidence)
            self._lookup_evidence[node] = evidence
        return self._lookup_evidence.get(node, {})

    def _draft_node(self, node: int) -> DraftNode:
        return DraftNode(self.request, self.tree, node, self._suffixes[node])

    def _merged(self, node: int) -> Evidence:
        evidence = dict(self._look_up(node))
        for model, candidates in self._drawn[node].items():
            for token, score in zip(candidates.tokens, log_odds(candidates.chances), strict=True):
                others = [pair for pair in evidence.get(token, ()) if pair[0] is not NO_MODEL_PROPOSES]
                evidence[token] = [*others, (model.proposes, 1), (model.log_odds, score)]
            for token, noise in self.request.centred_noise(self.tree.depths[node], candidates.tokens).items():
                evidence[token].append((model.noise, noise))
        return evidence


class TreeDrafter:
    """Methods that take a request's `states` change them in place."""

    def __init__(
        self, sources: Sequence[DraftSource], verifier: Verifier, vocab_size: int, max_draft_length: float
    ) -> None:
        """Model sources give up a text, and free their state for it, once it has `max_draft_length` tokens."""
        self.taps = sorted({tap for source in sources for tap in source.taps})
        self._sources = sources
        self._models = [source for source in sources if isinstance(source, ModelSource)]
        self._lookups = [source for source in sources if isinstance(source, LookupSource)]
        self._verifier = verifier
        self._vocab_size = vocab_size
        self.max_draft_length = max_draft_length
        self._costs = DraftCosts(max((model.block_size for model in self._models), default=1))
        self._awaiting_outcome: dict[int, GrowingTree] = {}
        features = [NO_MODEL_PROPOSES, *(feature for source in sources for feature in source.features)]
        self._acceptance = {
            is_greedy: AcceptanceModels(AcceptanceModel(features), AcceptanceModel(features, beside_model=True))
            for is_greedy in (True, False)
        }
        self._has_warned = False

    def max_reuse(self, prefix_states: SourceStates, num_shared: int) -> int:
        limits = (source.max_reuse(prefix_states.get(source), num_shared) for source in self._sources)
        return min(limits, default=num_shared)

    def open(self, request: RequestView, prefix_states: SourceStates) -> SourceStates:
        states = ((source, source.open(request, prefix_states.get(source))) for source in self._sources)
        return {source: state for source, state in states if state is not None}

    def close(self, request: RequestView, states: SourceStates) -> None:
        """Leave in `states` only what the prefix cache should keep."""
        self._awaiting_outcome.pop(request.id, None)
        for source in list(states):
            if (kept := source.close(states.pop(source), request)) is not None:
                states[source] = kept

    def clear(self) -> None:
        for source in self._sources:
            source.clear()

    def explain(self) -> str:
        return self._costs.explain()

    def is_copying(self, request: RequestView, states: SourceStates) -> bool:
        """Return whether a lookup source has a long match. With a draft model, a round would cost too much for that."""
        lookups = [source for source in self._lookups if source in states]
        return not self._models and any(source.has_long_match(states[source], request) for source in lookups)

    def propose(self, wanted: Sequence[TreeRequest]) -> list[DraftTree]:
        for source in self._lookups:
            source.start_round(wanted)
        trees, for_models = [], []
        for asked in wanted:
            room = self._room_in_models(asked.request, asked.states)
            asked = asked._replace(max_depth=min(asked.max_depth, room)) if room > 0 else asked
            acceptance = self._acceptance[asked.request.sampling_state.settings.greedy]
            tree = GrowingTree(asked, self._verifier, acceptance, self._vocab_size)
            self._awaiting_outcome[asked.request.id] = tree
            trees.append(tree)
            if room > 0:
                for_models.append(tree)
            else:
                while frontier := tree.builder.frontier(_NO_CALL):
                    tree.extend_by_lookup(frontier)
        if for_models:
            self._grow_by_models(for_models, wanted[0].shape.tokens_per_s)
        return [tree.finish() for tree in trees]

    def source_of(self, request_id: int, path: Sequence[int]) -> str:
        """Return the source of the last guess of a path in the tree that is being verified."""
        return self._awaiting_outcome[request_id].source_of(path)

    def without_private_guesses(self, request_id: int, tree: DraftTree, output: Sequence[int]) -> DraftTree:
        """Return the tree that is being verified, without what may reveal other texts than the round's `output`."""

        def may_show(node: int) -> bool:
            path = tree.path(node)
            return path == output[: len(path)] or not self._awaiting_outcome[request_id].is_private(path)

        return tree.subtree(filter(may_show, range(1, len(tree))))

    def draft_logits(
        self, request: RequestView, states: SourceStates, path: Sequence[int]
    ) -> NDArray[np.float32] | None:
        """Return the draft model's logits after a path in the tree that is being verified, if it can give them.

        Where drafting has not computed them, this takes a call, on a fork so that the round's own state stays as it is.
        """
        tree = self._awaiting_outcome.get(request.id)
        if tree is not None and (logits := tree.draft_logits(path)) is not None:
            return logits
        if self._room_in_models(request, states) <= len(path) or (model := self._models[0]).taps:
            return None
        if tree is None:
            self._catch_up(states, request.tokens, max_uncomputed=1)
        text = (*request.tokens, *path)
        fork = model.open(request._replace(tokens=text), states[model])
        self._catch_up({model: fork}, text, PREFILL_CHUNK_TOKENS)
        frontier = Frontier(fork, text, DraftTree(text[-1]), [0])
        (expanded,), (row,) = model.expand([frontier]), model.rows(frontier)
        return None if row is None else expanded.row(row).copy()

    def observe(self, states: SourceStates, step: TargetStep, *, will_draft: bool) -> None:
        """Tell the sources about a forward pass of the target. Models follow its prefill if they will be used."""
        tree = self._awaiting_outcome.pop(step.request.id, None)
        # Under the other rules, learning would change later requests' texts.
        if tree is not None and self._verifier.is_drafter_invariant:
            for was_right in tree.learn(step.request.tokens[step.start + 1 :]):
                self._costs.observe_outcome(was_right=was_right)
        for source, state in states.items():
            source.observe(state, self._with_own_taps(step, source) if self.taps else step)
        if step.tree is None and will_draft and self._costs.pays and self._room_in_models(step.request, states) > 1:
            self._catch_up(states, step.request.tokens[: step.start + len(step.tokens) + 1], max_uncomputed=1)

    def _with_own_taps(self, step: TargetStep, source: DraftSource) -> TargetStep:
        hidden = step.output.hidden[:, [self.taps.index(tap) for tap in source.taps]] if source.taps else None
        return step._replace(output=step.output._replace(hidden=hidden))

    def _room_in_models(self, request: RequestView, states: SourceStates) -> int:
        """Return how deep the models can guess. If the text has outgrown the cache budget, drop their states."""
        if len(request.tokens) >= self.max_draft_length:
            for model in self._models:
                states.pop(model, None)
        limits = [model.max_positions if model in states else 0 for model in self._models]
        return min(limits, default=0) + 1 - len(request.tokens)

    def _catch_up(self, states: SourceStates, text: Sequence[int], max_uncomputed: int) -> None:
        for model in self._models:
            while (num_uncomputed := model.num_uncomputed(states[model], text)) > max(max_uncomputed, 1):
                started_s, num_tokens = time.perf_counter(), min(num_uncomputed - 1, PREFILL_CHUNK_TOKENS)
                model.prefill(states[model], text, num_tokens)
                if num_tokens >= 32:
                    self._costs.prefill_token_s = (time.perf_counter() - started_s) / num_tokens

    def _grow_by_models(self, trees: Sequence[GrowingTree], tokens_per_s: float | None) -> None:
        frontiers = _frontiers(trees, self._costs.first_call(tokens_per_s, len(trees)))
        if not frontiers and tokens_per_s is not None:
            model = self._models[0]
            if probe := self._costs.probe(sum(model.num_uncomputed(t.states[model], t.request.tokens) for t in trees)):
                frontiers = _frontiers(trees, probe)
        for tree in frontiers:
            self._catch_up(tree.states, tree.request.tokens, min(_MAX_UNCOMPUTED, PREFILL_CHUNK_TOKENS // len(trees)))
        while frontiers:
            started_s = time.perf_counter()
            self._expand(frontiers)
            self._costs.observe_call(started_s)
            frontiers = _frontiers(list(frontiers), self._costs.next_call(tokens_per_s, len(frontiers)))

    def _expand(self, frontiers: dict[GrowingTree, Sequence[tuple[int, int]]]) -> None:
        nodes = {tree: [node for node, _ in frontier] for tree, frontier in frontiers.items()}
        expanded = {}
        for model in self._models:
            asked = [Frontier(t.states[model], t.request.tokens, t.tree, nodes[t]) for t in nodes]
            expanded[model] = list(map(Expansion, model.expand(asked), map(model.rows, asked)))
        for index, (tree, frontier) in enumerate(frontiers.items()):
            try:
                tree.extend_by_models(frontier, {model: answers[index] for model, answers in expanded.items()})
            except NonFiniteLogitsError:
                self._costs.observe_outcome(was_right=False)
                if not self._has_warned:
                    _log.warning("The draft model or head gave non-finite logits, so it cannot help; download it again")
                self._has_warned = True


def _frontiers(trees: Sequence[GrowingTree], call: DraftCall) -> dict[GrowingTree, Sequence[tuple[int, int]]]:
    return {tree: frontier for tree in trees if (frontier := tree.builder.frontier(call))}
