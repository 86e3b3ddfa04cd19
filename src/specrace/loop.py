"""The one decoding loop: plan, draft, score, verify, commit.

Plain decoding is a tree with only its root, and a single request is a batch of one. A request that is still reading
its prompt takes part with a chunk of it.
"""

import itertools
import logging
import time
from collections.abc import Sequence

from specrace.backends.context import PROMPT_CHUNK_TOKENS, Context, Contexts
from specrace.backends.contract import Backend, Feed, Logits
from specrace.drafters.drafter import Budget, Drafter, DraftRequest
from specrace.errors import SpecraceError
from specrace.planner import Planner
from specrace.request import Request
from specrace.rules.rule import Rule
from specrace.trees.tree import TokenTree

_log = logging.getLogger("specrace")
_ROUNDS_TO_GIVE_UP_HOPE = 24


class Loop:
    """Not safe for several threads at once."""

    def __init__(self, backend: Backend, drafter: Drafter | None, rule: Rule, planner: Planner) -> None:
        self._backend = backend
        self._drafter = drafter
        self._rule = rule
        self._planner = planner
        self._contexts = Contexts(backend)
        self._running: dict[Request, Context] = {}
        self._ids: dict[Request, int] = {}
        self._next_ids = itertools.count()

    def step(self, requests: Sequence[Request]) -> None:
        """Advance these requests by one target call. If this raises, release them: they cannot go on."""
        started = time.perf_counter()
        decoding = [request for request in requests if request.stats.new_tokens]
        reading = [request for request in requests if not request.stats.new_tokens]

        trees = self._draft(decoding)
        feeds = {request: self._feed_tree(request, tree) for request, tree in trees.items()}
        feeds |= self._feed_prompts(reading)
        for (request, feed), logits in zip(feeds.items(), self._backend.score(list(feeds.values())), strict=True):
            if feed.wanted:
                self._verify(request, trees.get(request) or TokenTree(request.tokens[-1]), logits)
            self._commit(request)

        elapsed_s = time.perf_counter() - started
        for request in reading:
            request.stats.prefill_s += elapsed_s
        for request, tree in trees.items():
            request.stats.decode_s += elapsed_s
            request.stats.target_calls += 1
            request.stats.drafted_tokens += len(tree) - 1

    def release(self, request: Request) -> None:
        """Free what a request holds, whether it finished, failed or was abandoned."""
        if (context := self._running.pop(request, None)) is None:
            return
        self._contexts.close(context)
        view = self._view(request)
        del self._ids[request]
        if self._drafter is not None:
            self._drafter.finish(view)
        stats = request.stats
        if min(stats.target_calls, stats.drafted_tokens) >= _ROUNDS_TO_GIVE_UP_HOPE and not stats.accepted_tokens:
            _log.warning("None of %d guesses was accepted; try another --draft, or none", stats.drafted_tokens)

    def clear_cache(self) -> None:
        self._contexts.clear()
        if self._drafter is not None:
            self._drafter.clear_cache()

    def _draft(self, requests: Sequence[Request]) -> dict[Request, TokenTree]:
        trees = {request: TokenTree(request.tokens[-1]) for request in requests}
        if self._drafter is None or not requests:
            return trees
        # A round always adds one token of its own, so the last token is never worth a guess.
        shapes = zip(requests, self._planner.plan(len(requests)), strict=True)
        budgets = {request: Budget(shape.size, request.num_tokens_left - 1, shape) for request, shape in shapes}
        budgets = {request: budget for request, budget in budgets.items() if budget.max_guesses and budget.max_depth}
        if budgets:
            proposed = self._drafter.propose([self._view(request) for request in budgets], list(budgets.values()))
            if not isinstance(proposed, Sequence) or [type(tree) for tree in proposed] != [TokenTree] * len(budgets):
                raise SpecraceError("the drafter's propose() must return a list with one TokenTree per request")
            for (request, budget), tree in zip(budgets.items(), proposed, strict=True):
                trees[request] = self._within(budget, tree)
        return trees

    def _within(self, budget: Budget, tree: TokenTree) -> TokenTree:
        vocabulary = range(self._backend.vocab_size)
        nodes = [n for n in range(1, len(tree)) if tree.depths[n] <= budget.max_depth and tree.tokens[n] in vocabulary]
        return tree.subtree(nodes[: budget.max_guesses])

    def _feed_tree(self, request: Request, tree: TokenTree) -> Feed:
        context = self._running[request]
        root = context.next_slot
        parents = [root - 1] + [root + parent for parent in tree.parents[1:]]
        return context.feed([request.tokens[-1], *tree.tokens[1:]], parents, range(len(tree)))

    def _feed_prompts(self, requests: Sequence[Request]) -> dict[Request, Feed]:
        feeds, room = {}, PROMPT_CHUNK_TOKENS
        for request in requests:
            if request not in self._running:
                self._start(request)
            feeds[request] = self._running[request].read(request.tokens, room)
            room -= len(feeds[request].tokens)
            if room == 0:
                break
        return feeds

    def _start(self, request: Request) -> None:
        self._ids[request] = next(self._next_ids)
        context = self._running[request] = self._contexts.open(request.tokens)
        request.stats.cached_tokens = len(context.settled)
        if self._drafter is not None:
            self._drafter.start(self._view(request))

    def _verify(self, request: Request, tree: TokenTree, logits: Logits) -> None:
        for node, token in self._rule.verify(tree, logits, request.draw()):
            request.emit(token, logits, node, drafted=token in tree.children[node])
            if request.completion is not None:
                break

    def _commit(self, request: Request) -> None:
        self._running[request].settle(request.tokens)
        if self._drafter is not None and request.stats.new_tokens:
            self._drafter.commit(self._view(request))

    def _view(self, request: Request) -> DraftRequest:
        tokens = tuple(request.tokens)
        return DraftRequest(self._ids[request], tokens, request.stats.prompt_tokens, request.draw(), self._rule)
