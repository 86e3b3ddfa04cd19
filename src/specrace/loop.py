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
from specrace.planner.planner import Planner, Round
from specrace.request import Request
from specrace.rules.verifier import Verifier
from specrace.trees.tree import TokenTree

_log = logging.getLogger("specrace")
_request_ids = itertools.count()  # unique across engines, which may share a drafter
_GUESSES_TO_GIVE_UP_HOPE = 24


class Loop:
    """Not safe for several threads at once."""

    def __init__(self, backend: Backend, drafter: Drafter | None, verifier: Verifier, planner: Planner) -> None:
        self._backend = backend
        self._drafter = drafter
        self._verifier = verifier
        self._planner = planner
        self.contexts = Contexts(backend)
        self._running: dict[Request, Context] = {}
        self._ids: dict[Request, int] = {}

    def step(self, requests: Sequence[Request]) -> None:
        """Advance these requests by one target call. If this raises, release them: they cannot go on."""
        decoding = [request for request in requests if request.stats.new_tokens]
        reading = [request for request in requests if not request.stats.new_tokens]
        lengths = {request: len(request.tokens) for request in decoding}

        started = time.perf_counter()
        drafts = self._draft(decoding)
        drafted = time.perf_counter()
        trees = {request: drafts.get(request) or TokenTree(request.tokens[-1]) for request in requests}
        feeds = {request: self._feed_tree(request, trees[request]) for request in decoding}
        feeds |= self._feed_prompts(reading)
        all_logits = dict(zip(feeds, self._backend.score(list(feeds.values())), strict=True))
        scored = time.perf_counter()
        for request, feed in feeds.items():
            if feed.wanted:
                self._verify(request, trees[request], all_logits[request], was_drafted=request in drafts)
            self._running[request].settle(request.tokens)
        verified = time.perf_counter()
        for request in drafts:
            assert self._drafter is not None
            self._drafter.commit(self._view(request))
        ended = time.perf_counter()

        draft_s = drafted - started + ended - verified
        if decoding and not reading:
            num_tokens = sum(len(request.tokens) for request in decoding) - sum(lengths.values())
            self._planner.observe(Round(sum(map(len, trees.values())), num_tokens, draft_s, verified - drafted))
        elapsed_s = time.perf_counter() - started
        for request in reading:
            request.stats.prefill_s += elapsed_s
        for request in decoding:
            request.count_round(trees[request], lengths[request], elapsed_s, draft_s, target_s=scored - drafted)

    def release(self, request: Request) -> None:
        """Free what a request holds, whether it finished, failed or was abandoned."""
        if (context := self._running.pop(request, None)) is None:
            return
        self.contexts.close(context)
        view, stats = self._view(request), request.stats
        del self._ids[request]
        stats.plan = self._explain(request)
        if self._drafter is not None:
            self._drafter.finish(view)
        if min(stats.target_calls, stats.drafted_tokens) >= _GUESSES_TO_GIVE_UP_HOPE and not stats.accepted_tokens:
            _log.warning("None of %d guesses was accepted; try another --draft, or none", stats.drafted_tokens)

    def clear_cache(self) -> None:
        self.contexts.clear()
        if self._drafter is not None:
            self._drafter.clear_cache()

    def _draft(self, requests: Sequence[Request]) -> dict[Request, TokenTree]:
        planned = self._planner.plan([len(request.tokens) for request in requests]) if requests else None
        budgets = {
            request: Budget(shape.size, max_depth, shape)
            for request in requests
            if (shape := request.shape or planned) and shape.size and (max_depth := self._max_depth(request)) > 0
        }
        if self._drafter is None or not budgets:
            return {}
        trees = self._drafter.propose([self._view(request) for request in budgets], list(budgets.values()))
        return dict(zip(budgets, self._planner.choose(trees), strict=True))

    def _max_depth(self, request: Request) -> int:
        """A round always adds one token of its own, so the last token is never worth a guess."""
        if self._verifier.keeps_text:
            return request.num_tokens_left - 1
        return self._backend.max_positions - len(request.tokens) - 1  # or max_tokens would rewrite a text's ending

    def _feed_tree(self, request: Request, tree: TokenTree) -> Feed:
        context = self._running[request]
        root = context.next_slot
        return context.feed(tree.tokens, [root - 1] + [root + parent for parent in tree.parents[1:]], range(len(tree)))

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
        self._ids[request] = next(_request_ids)
        context = self._running[request] = self.contexts.open(request.tokens)
        request.stats.cached_tokens = len(context.settled)
        if self._drafter is not None:
            self._drafter.start(self._view(request))

    def _verify(self, request: Request, tree: TokenTree, logits: Logits, *, was_drafted: bool) -> None:
        if self._drafter is not None and was_drafted:
            self._drafter._observe(self._view(request), tree, logits)
        for node, token in self._verifier.verify(tree, logits, request.draw()):
            request.emit(token, logits, node, drafted=token in tree.children[node])
            if request.completion is not None:
                break

    def _view(self, request: Request) -> DraftRequest:
        text, prompt_length, draw = tuple(request.tokens), request.stats.prompt_tokens, request.draw()
        return DraftRequest(self._ids[request], text, prompt_length, request.prediction, draw, self._verifier)

    def _explain(self, request: Request) -> str:
        stats = request.stats
        num_drafted = stats.target_calls - stats.plain_calls
        choice = "plain decoding"
        if num_drafted:
            choice = f"{stats.drafted_tokens / num_drafted:.1f} guesses in {num_drafted} of {stats.target_calls} calls"
        reasons = [self._planner.explain(), self._drafter._explain() if self._drafter else ""]
        return f"{choice}: " + "; ".join(filter(None, reasons))
