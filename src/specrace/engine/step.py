"""The one decoding loop: plan, draft, score, verify, commit.

Plain decoding is a tree with only its root, and a single request is a batch of one. A request that is still reading
its prompt takes part with a chunk of it.
"""

import logging
import time
from collections.abc import Iterable, Sequence

from specrace.backends.base import Backend, ForwardInput, Logits
from specrace.backends.token_cache import PREFILL_CHUNK_TOKENS, Context, Contexts, common_prefix_length
from specrace.engine.request import Request
from specrace.speculation.drafters.drafter import Budget, Drafter, DraftRequest
from specrace.speculation.planner.planner import Planner, Round
from specrace.speculation.rules.verifier import Verifier
from specrace.speculation.tree import TokenTree

_log = logging.getLogger("specrace")
_GUESSES_TO_GIVE_UP_HOPE = 24
_SHARED_CHUNK_TOKENS = 72  # of prompts, in a step that others are waiting on for their next token


class Loop:
    """Not safe for several threads at once."""

    def __init__(
        self, backend: Backend, drafter: Drafter | None, verifier: Verifier, planner: Planner, *, reuses: bool = True
    ) -> None:
        self._backend = backend
        self._drafter = drafter
        self._verifier = verifier
        self._planner = planner
        self.contexts = Contexts(backend, reuses=reuses)
        self._running: dict[Request, Context] = {}

    def step(self, requests: Sequence[Request]) -> None:
        """Advance these requests by one target call. If this raises, release them: their caches cannot go on."""
        decoding = [request for request in requests if self._is_decoding(request)]
        reading = [request for request in requests if request not in decoding]
        lengths = {request: len(request.tokens) for request in decoding}

        started = time.perf_counter()
        feeds = self._feed_prompts(reading, _SHARED_CHUNK_TOKENS if decoding else PREFILL_CHUNK_TOKENS)
        if self._drafter is not None and self._planner.may_draft(len(requests)):
            for request, feed in feeds.items():
                self._drafter._read(self._view(request), len(self._running[request].settled) + len(feed.tokens))
        num_prompt_rows = sum(len(feed.tokens) for feed in feeds.values())
        drafts = self._draft(decoding, num_prompt_rows)
        drafted = time.perf_counter()
        trees = {request: drafts.get(request) or TokenTree(request.tokens[-1]) for request in decoding}
        feeds |= {request: self._feed_tree(request, trees[request]) for request in decoding}
        all_logits = dict(zip(feeds, self._backend.score(list(feeds.values())) if feeds else [], strict=True))
        scored = time.perf_counter()
        for request, feed in feeds.items():
            try:
                if request in lengths:
                    self._verify(request, trees[request], all_logits[request], was_drafted=request in drafts)
                elif feed.logits_indices:
                    self._end_chunk(request, feed, all_logits[request])
            except Exception as error:  # it is this request's own, so the others go on
                request.error = error
            self._running[request].settle(request.tokens)
        verified = time.perf_counter()
        for request in drafts:
            assert self._drafter is not None
            self._drafter.commit(self._view(request))
        ended = time.perf_counter()

        draft_s = drafted - started + ended - verified
        if decoding:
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
        stats.plan = self._explain(request)
        if self._drafter is not None:
            self._drafter.finish(view)
        if min(stats.target_calls, stats.drafted_tokens) >= _GUESSES_TO_GIVE_UP_HOPE and not stats.accepted_tokens:
            _log.warning("None of %d guesses was accepted; try another --draft, or none", stats.drafted_tokens)

    def limit_prefix_cache(self, num_tokens: int) -> None:
        self.contexts.limit(num_tokens)
        if self._drafter is not None:
            self._drafter._limit_prefix_cache(num_tokens)

    def clear_cache(self) -> None:
        self.contexts.clear()
        if self._drafter is not None:
            self._drafter.clear_cache()

    def _is_decoding(self, request: Request) -> bool:
        """One that was released and has come back must first read its text again."""
        context = self._running.get(request)
        return bool(request.stats.new_tokens and context and len(context.settled) == len(request.tokens) - 1)

    def _draft(self, requests: Sequence[Request], num_prompt_rows: int) -> dict[Request, TokenTree]:
        lengths = [len(request.tokens) for request in requests]
        planned = self._planner.plan(lengths, num_prompt_rows) if requests else None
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

    def _feed_tree(self, request: Request, tree: TokenTree) -> ForwardInput:
        context = self._running[request]
        root = context.next_slot
        return context.feed(tree.tokens, [root - 1] + [root + parent for parent in tree.parents[1:]], range(len(tree)))

    def _feed_prompts(self, requests: Sequence[Request], room: int) -> dict[Request, ForwardInput]:
        """Short prompts go first, up to half of the room, so that they need not wait for the end of a long one."""
        feeds: dict[Request, ForwardInput] = {}
        short = [request for request in requests if self._num_unread(request) <= PREFILL_CHUNK_TOKENS]
        long = [request for request in requests if request not in short]
        for group, kept_back in ((short, room // 2 if long else 0), (long, 0)):
            for request in group:
                if room > kept_back and (feed := self._next_chunk(request, room - kept_back, feeds)):
                    feeds[request] = feed
                    room -= len(feed.tokens)
        return feeds

    def _num_unread(self, request: Request) -> int:
        context = self._running.get(request)
        return len(request.tokens) - (len(context.settled) if context else self.contexts.closest(request.tokens)[0])

    def _next_chunk(self, request: Request, room: int, others: Iterable[Request]) -> ForwardInput | None:
        if request not in self._running:
            if self.contexts.reuses and any(self._is_about_to_read(other, request) for other in others):
                return None
            self._start(request)
        context, has_output = self._running[request], request.stats.new_tokens > 0
        feed = context.read(request.tokens[:-1] if has_output else request.tokens, room)
        if has_output:
            return feed._replace(logits_indices=[]) if feed.tokens else None
        return feed._replace(logits_indices=range(len(feed.tokens))) if request.prompt_logprobs is not None else feed

    def _is_about_to_read(self, other: Request, request: Request) -> bool:
        """Whether waiting a step would let a request take much of its prompt from another's cache."""
        gain = common_prefix_length(other.tokens, request.tokens) - len(self._running[other].settled)
        return gain >= 16 and self._backend.drafts == "trees"

    def _end_chunk(self, request: Request, feed: ForwardInput, logits: Logits) -> None:
        start = len(self._running[request].settled)
        if request.prompt_logprobs is not None:
            request.score_prompt(logits, start, len(feed.tokens))
        if start + len(feed.tokens) == len(request.tokens):
            last = logits if len(feed.logits_indices) == 1 else logits.from_row(len(feed.logits_indices) - 1)
            self._verify(request, TokenTree(request.tokens[-1]), last, was_drafted=False)

    def _start(self, request: Request) -> None:
        needs_every_row = request.prompt_logprobs is not None and not request.stats.new_tokens
        context = self._running[request] = self.contexts.open(request.tokens[:1] if needs_every_row else request.tokens)
        if not request.stats.new_tokens:
            request.stats.cached_tokens = len(context.settled)
        if self._drafter is not None:
            self._drafter.start(self._view(request))

    def _verify(self, request: Request, tree: TokenTree, logits: Logits, *, was_drafted: bool) -> None:
        if self._drafter is not None and was_drafted:
            self._drafter._observe(self._view(request), tree, logits)
        for node, token in self._verifier.verify(tree, logits, request.sampling_state()):
            request.emit(token, logits, node, drafted=token in tree.children[node])
            if request.completion is not None:
                break

    def _view(self, request: Request) -> DraftRequest:
        text, prompt_length, draw = tuple(request.tokens), request.stats.prompt_tokens, request.sampling_state()
        return DraftRequest(request.id, text, prompt_length, request.prediction, draw, self._verifier)

    def _explain(self, request: Request) -> str:
        stats = request.stats
        num_drafted = stats.target_calls - stats.plain_calls
        choice = "plain decoding"
        if num_drafted:
            choice = f"{stats.drafted_tokens / num_drafted:.1f} guesses in {num_drafted} of {stats.target_calls} calls"
        reasons = [self._planner.explain(), self._drafter._explain() if self._drafter else ""]
        return f"{choice}: " + "; ".join(filter(None, reasons))
