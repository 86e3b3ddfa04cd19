"""The engine's drafter, which runs a list of draft sources and merges their guesses into one tree per request.

Lookup sources cost next to nothing, so a dynamic tree consults them at every node. Each call of the model sources then
expands the nodes that the trees of all requests still want. A long copy leaves none wanted, and where lookup has
guessed a few tokens ahead, one call checks and continues them all.
"""

import logging
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from specrace.backends.token_cache import PREFILL_CHUNK_TOKENS
from specrace.errors import NonFiniteLogitsError
from specrace.speculation.drafters.growing_tree import (
    NO_MODEL_PROPOSES,
    AcceptanceModels,
    Expansion,
    GrowingTree,
    TreeRequest,
)
from specrace.speculation.drafters.source import (
    DraftSource,
    Frontier,
    LookupSource,
    ModelSource,
    RequestView,
    SourceStates,
    TargetStep,
)
from specrace.speculation.drafters.user_drafter import Budget, UserDrafterSource
from specrace.speculation.planner.acceptance_model import AcceptanceModel
from specrace.speculation.planner.draft_costs import DraftCosts
from specrace.speculation.rules.verifier import Verifier
from specrace.speculation.tree import TokenTree
from specrace.speculation.trees.builder import DraftCall

_log = logging.getLogger("specrace")
_NO_CALL = DraftCall(coverage=0, cost=0)  # A dynamic tree has seen all that lookup knows, and a fixed one ignores this.
_MAX_UNCOMPUTED = 24  # A request's first draft call takes along up to this many tokens, in place of a prefill call.


class TreeDrafter:
    """Methods that take a request's `states` change them in place."""

    def __init__(
        self, sources: Sequence[DraftSource], verifier: Verifier, vocab_size: int, max_draft_length: float
    ) -> None:
        """Model sources give up a text, and free their state for it, once it has `max_draft_length` tokens."""
        self.taps = sorted({tap for source in sources for tap in source.taps})
        self._sources = sources
        self._models = [source for source in sources if isinstance(source, ModelSource)]
        self._user = next((source for source in sources if isinstance(source, UserDrafterSource)), None)
        self._verifier = verifier
        self._vocab_size = vocab_size
        self._max_draft_length = max_draft_length
        self._costs = DraftCosts(max((model.block_size for model in self._models), default=1))
        self._awaiting_outcome: dict[int, GrowingTree] = {}
        features = [NO_MODEL_PROPOSES, *(feature for source in sources for feature in source.features)]
        self._acceptance = {
            is_greedy: AcceptanceModels(AcceptanceModel(features), AcceptanceModel(features, beside_model=True))
            for is_greedy in (True, False)
        }
        self._has_warned = False

    def max_reuse(self, prefix_states: SourceStates, num_shared: int) -> int:
        return min((each.max_reuse(prefix_states.get(each), num_shared) for each in self._sources), default=num_shared)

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
        lookups = [source for source in states if isinstance(source, LookupSource)]
        return not self._models and any(source.has_long_match(states[source], request) for source in lookups)

    def propose(self, wanted: Sequence[TreeRequest]) -> list[TokenTree]:
        if (user := self._user) is not None:
            budgets = [Budget(each.shape.size, each.max_depth) for each in wanted]
            user.propose([each.states[user] for each in wanted], [each.request for each in wanted], budgets)
            if len(self._sources) == 1:
                return [user.whole_tree(each.states[user], each.request) for each in wanted]
        trees, for_models = [], []
        for each in wanted:
            room = self._room_in_models(each.request, each.states)
            each = each._replace(max_depth=min(each.max_depth, room)) if room > 0 else each
            acceptance = self._acceptance[each.request.sampling_state.settings.greedy]
            tree = GrowingTree(each, self._verifier, acceptance, self._vocab_size)
            self._awaiting_outcome[each.request.id] = tree
            trees.append(tree)
            if room > 0:
                for_models.append(tree)
            else:
                while frontier := tree.builder.frontier(_NO_CALL):
                    tree.extend_by_lookup(frontier)
        if for_models:
            self._grow_by_models(for_models, wanted[0].shape.tokens_per_s)
        return [tree.builder.result() for tree in trees]

    def source_of(self, request_id: int, states: SourceStates, path: Sequence[int]) -> str:
        """Return the source of the last guess of a path in the tree that is being verified."""
        if self._user is not None and len(self._sources) == 1:
            return self._user.source_of(states[self._user], path)
        return self._awaiting_outcome[request_id].source_of(path)

    def without_private_guesses(self, request_id: int, tree: TokenTree, output: Sequence[int]) -> TokenTree:
        """Return the tree that is being verified, without what may reveal other texts than the round's `output`."""
        grown = self._awaiting_outcome.get(request_id)  # A user's drafter that works alone has none.

        def may_show(node: int) -> bool:
            path = tree.path(node)
            return path == output[: len(path)] or (grown is not None and not grown.is_private(path))

        return tree._subtree(filter(may_show, range(1, len(tree))))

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
        frontier = Frontier(fork, text, TokenTree(text[-1]), [0])
        (expanded,), (row,) = model.expand([frontier]), model.rows(frontier)
        return None if row is None else expanded.row(row).copy()

    def observe(self, states: SourceStates, step: TargetStep, *, will_draft: bool) -> None:
        """Tell the sources about a forward pass of the target. Models follow its prefill if they will be used."""
        tree = self._awaiting_outcome.pop(step.request.id, None)
        if tree is not None and self._verifier.keeps_text:  # Otherwise, learning would change later requests' texts.
            for was_right in tree.learn(step.request.tokens[step.start + 1 :]):
                self._costs.observe_outcome(was_right=was_right)
        if step.was_drafted and self._user is not None and len(self._sources) == 1:
            self._user.learn(states[self._user], step)
        for source, state in states.items():
            source.observe(state, self._with_own_taps(step, source) if self.taps else step)
        if step.tree is None and will_draft and self._costs.pays and self._room_in_models(step.request, states) > 1:
            self._catch_up(states, step.request.tokens[: step.start + len(step.tokens) + 1], max_uncomputed=1)

    def _with_own_taps(self, step: TargetStep, source: DraftSource) -> TargetStep:
        hidden = step.output.hidden[:, [self.taps.index(tap) for tap in source.taps]] if source.taps else None
        return step._replace(output=step.output._replace(hidden=hidden))

    def _room_in_models(self, request: RequestView, states: SourceStates) -> int:
        """Return how deep the models can guess. If the text has outgrown the cache budget, drop their states."""
        if len(request.tokens) >= self._max_draft_length:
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
            asked = [Frontier(t.states[model], t.request.tokens, t.builder.tree, nodes[t]) for t in nodes]
            expanded[model] = list(map(Expansion, model.expand(asked), map(model.rows, asked)))
        for index, (tree, frontier) in enumerate(frontiers.items()):
            try:
                tree.extend_by_models(frontier, {model: each[index] for model, each in expanded.items()})
            except NonFiniteLogitsError:
                self._costs.observe_outcome(was_right=False)
                if not self._has_warned:
                    _log.warning("The draft model or head gave non-finite logits, so it cannot help; download it again")
                self._has_warned = True


def _frontiers(trees: Sequence[GrowingTree], call: DraftCall) -> dict[GrowingTree, Sequence[tuple[int, int]]]:
    return {tree: frontier for tree in trees if (frontier := tree.builder.frontier(call))}
