"""The built-in drafter: a draft model, lookup, or both in one tree.

Lookup costs next to nothing, so a dynamic tree consults it at every node. Each call of the draft model then expands
the nodes that the trees of all requests still want. A long copy leaves none wanted, and where lookup has guessed a few
tokens ahead, one call checks and continues them all.
"""

import logging
import time
from collections.abc import Sequence

from specrace.backends.base import Logits
from specrace.backends.token_cache import PREFILL_CHUNK_TOKENS, Context
from specrace.errors import NonFiniteLogitsError
from specrace.speculation.drafters.clues import fresh_odds
from specrace.speculation.drafters.draft import Draft, Judges
from specrace.speculation.drafters.draft_model import Branches, DraftModel
from specrace.speculation.drafters.drafter import Budget, Drafter, DraftRequest
from specrace.speculation.drafters.lookup import Lookup, RequestLookup
from specrace.speculation.tree import TokenTree
from specrace.speculation.trees.shape import Offer

_log = logging.getLogger("specrace")
_NOTHING_TO_ADD = Offer(reach=0, price=0)  # a dynamic tree has peeked at all that lookup knows; a fixed one ignores it


class MergedDrafter(Drafter):
    def __init__(self, model: DraftModel | None, lookup: Lookup | None, max_draft_length: float) -> None:
        self._max_draft_length = max_draft_length
        self._model = model
        self._lookup = lookup
        self._contexts: dict[int, Context] = {}
        self._lookups: dict[int, RequestLookup] = {}
        self._drafts: dict[int, Draft] = {}  # that await their outcome
        self._judges = {
            greedy: Judges(fresh_odds(with_model=False), fresh_odds(with_model=True)) for greedy in (True, False)
        }
        self._has_warned = False

    def start(self, request: DraftRequest) -> None:
        if self._lookup is not None:
            self._lookups[request.id] = RequestLookup(self._lookup, request)
        if self._model is not None and len(request.tokens) < self._max_draft_length:
            self._contexts[request.id] = self._model.contexts.open(request.tokens)

    def propose(self, requests: Sequence[DraftRequest], budgets: Sequence[Budget]) -> Sequence[TokenTree]:
        by_model = []
        for request, budget in zip(requests, budgets, strict=True):
            room = self._room_in_model(request)
            if room > 0:
                budget = Budget(budget.max_guesses, min(budget.max_depth, room), budget._shape)
            judges = self._judges[request._draw.sampling.greedy]
            draft = self._drafts[request.id] = Draft(request, budget, self._lookups.get(request.id), judges)
            if room > 0:
                by_model.append(draft)
            elif self._lookup is not None:
                while wanted := draft.growth.wanted(_NOTHING_TO_ADD):
                    draft.expand_by_lookup(wanted)
        if self._model is not None and by_model:
            self._grow(self._model, by_model, budgets[0]._shape.tokens_per_s)
        return [self._drafts[request.id].growth.result() for request in requests]

    def commit(self, request: DraftRequest) -> None:
        draft = self._drafts.pop(request.id)
        if request._verifier.keeps_text:  # otherwise what it learnt would change the text of later requests
            draft.learn(request.tokens, self._model)
        if (context := self._contexts.get(request.id)) is not None:
            context.settle(request.tokens)

    def finish(self, request: DraftRequest) -> None:
        self._drafts.pop(request.id, None)
        if self._lookup is not None and self._lookups.pop(request.id, None) is not None:
            self._lookup.note_reply(request)
        if self._model is not None and (context := self._contexts.pop(request.id, None)):
            self._model.contexts.close(context)

    def clear_cache(self) -> None:
        if self._lookup is not None:
            self._lookup.clear()
        if self._model is not None:
            self._model.contexts.clear()

    def _read(self, request: DraftRequest, num_tokens: int) -> None:
        if self._model is not None and self._model.pays and self._room_in_model(request) > 1:
            self._model.catch_up(self._contexts[request.id], request.tokens[: num_tokens + 1], max_unread=1)

    def _limit_prefix_cache(self, num_tokens: int) -> None:
        if self._model is not None:
            self._model.contexts.limit(num_tokens)

    def _observe(self, request: DraftRequest, tree: TokenTree, target: Logits) -> None:
        if self._lookup is not None:
            self._lookup.note_logits(request, tree, target)

    def _explain(self) -> str:
        model = self._model
        if model is None or not model.call_s:
            return ""
        verdict = "" if model.pays else ", which does not pay, so it is only tried now and then"
        return f"the draft model takes {model.call_s * 1e3:.3g} ms a call and guesses {model.reach:.0%}{verdict}"

    def _room_in_model(self, request: DraftRequest) -> int:
        """Return how deep the draft model can guess. If the text has outgrown the budget, free its cache there."""
        if self._model is None or len(request.tokens) >= self._max_draft_length:
            self._contexts.pop(request.id, None)
            return 0
        return self._model.max_positions + 1 - len(request.tokens)

    def _grow(self, model: DraftModel, drafts: Sequence[Draft], tokens_per_s: float | None) -> None:
        contexts = {draft: self._contexts[draft.request.id] for draft in drafts}
        branches = {draft: Branches(contexts[draft], draft.request.tokens) for draft in drafts}
        num_unread = sum(len(draft.request.tokens) - len(contexts[draft].settled) for draft in drafts)

        wanted = _wanted(drafts, model.offer(tokens_per_s, len(drafts)))
        if not wanted and tokens_per_s is not None and (probe := model.probe(num_unread)):
            wanted = _wanted(drafts, probe)
        for draft in wanted:
            model.catch_up(
                contexts[draft], draft.request.tokens, max_unread=min(24, PREFILL_CHUNK_TOKENS // len(drafts))
            )
        while wanted:
            started = time.perf_counter()
            feeds = [branches[draft].feed(draft.growth.tree, [n for n, _ in nodes]) for draft, nodes in wanted.items()]
            for (draft, nodes), logits in zip(wanted.items(), model.score(feeds), strict=True):
                try:
                    draft.expand_by_model(nodes, logits)
                except NonFiniteLogitsError:
                    self._warn_of_damage()
                    model.note_outcome(hit=False)
            model.note_call(time.perf_counter() - started)
            wanted = _wanted(list(wanted), model.offer(tokens_per_s, len(wanted)))

    def _warn_of_damage(self) -> None:
        if not self._has_warned:
            _log.warning("The draft model gave non-finite logits, so it cannot help; download it again")
        self._has_warned = True


def _wanted(drafts: Sequence[Draft], offer: Offer) -> dict[Draft, Sequence[tuple[int, int]]]:
    return {draft: nodes for draft in drafts if (nodes := draft.growth.wanted(offer))}
