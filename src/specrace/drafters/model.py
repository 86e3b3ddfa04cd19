"""Guesses from a small model with the target's tokenizer.

Each call of the draft model expands the nodes that the shapes ask for, in all requests at once. Expanded nodes stay
in the draft's cache as branches, so those that the target accepts need not be read again.
"""

import logging
from collections.abc import Sequence

from specrace.backends.context import PROMPT_CHUNK_TOKENS, Context, Contexts
from specrace.backends.contract import Backend, Feed, Logits
from specrace.drafters.drafter import Budget, Drafter, DraftRequest
from specrace.errors import NonFiniteLogitsError
from specrace.trees.tree import TokenTree

_log = logging.getLogger("specrace")


class ModelDrafter(Drafter):
    def __init__(self, backend: Backend, target_vocab_size: int) -> None:
        self._backend = backend
        self._vocab_size = target_vocab_size
        self._contexts = Contexts(backend)
        self._open: dict[int, Context] = {}
        self._has_warned = False

    def start(self, request: DraftRequest) -> None:
        context = self._open[request.id] = self._contexts.open(request.tokens)
        if len(request.tokens) < self._backend.max_positions:
            self._catch_up(context, request.tokens, max_unread=1)

    def propose(self, requests: Sequence[DraftRequest], budgets: Sequence[Budget]) -> Sequence[TokenTree]:
        drafts = []
        for request, budget in zip(requests, budgets, strict=True):
            max_depth = min(budget.max_depth, self._backend.max_positions + 1 - len(request.tokens))
            if max_depth > 0:
                self._catch_up(self._open[request.id], request.tokens, max_unread=PROMPT_CHUNK_TOKENS // len(requests))
            drafts.append(_Draft(request, budget, max_depth, self._open[request.id]))

        growing = drafts
        while growing := [draft for draft in growing if draft.wants_more()]:
            feeds = [draft.feed() for draft in growing]
            for draft, logits in zip(growing, self._backend.score(feeds, self._vocab_size), strict=True):
                try:
                    draft.extend(logits)
                except NonFiniteLogitsError:
                    self._warn_of_damage()
        return [draft.growth.result() for draft in drafts]

    def commit(self, request: DraftRequest) -> None:
        self._open[request.id].settle(request.tokens)

    def finish(self, request: DraftRequest) -> None:
        if (context := self._open.pop(request.id, None)) is not None:
            self._contexts.close(context)

    def clear_cache(self) -> None:
        self._contexts.clear()

    def _catch_up(self, context: Context, text: Sequence[int], max_unread: int) -> None:
        while (num_unread := len(text) - len(context.settled)) > max(max_unread, 1):
            self._backend.score([context.read(text, min(num_unread - 1, PROMPT_CHUNK_TOKENS))])
            context.settle(text)

    def _warn_of_damage(self) -> None:
        if not self._has_warned:
            _log.warning("The draft model gave non-finite logits, so it cannot help; download it again")
        self._has_warned = True


class _Draft:
    """One request's tree while it grows."""

    def __init__(self, request: DraftRequest, budget: Budget, max_depth: int, context: Context) -> None:
        self.growth = budget._shape.grow(request.tokens[-1], max_depth)
        self._request = request
        self._scored = budget._shape.adaptive
        self._context = context
        self._slots: dict[int, int] = {}  # of the expanded nodes
        self._wanted: Sequence[tuple[int, int]] = []

    def wants_more(self) -> bool:
        self._wanted = self.growth.wanted()
        return bool(self._wanted)

    def feed(self) -> Feed:
        if not self._slots:  # the root comes last of the tokens that the draft model has yet to read
            self._slots[0] = len(self._request.tokens) - 1
            return self._context.read(self._request.tokens)
        tree, nodes = self.growth.tree, [node for node, _ in self._wanted]
        self._slots.update((node, slot) for slot, node in enumerate(nodes, self._context.next_slot))
        parents = [self._slots[tree.parents[node]] for node in nodes]
        return self._context.feed([tree.tokens[node] for node in nodes], parents, range(len(nodes)))

    def extend(self, logits: Logits) -> None:
        tree, rule = self.growth.tree, self._request._rule
        for row, (node, count) in enumerate(self._wanted):
            draw = self._request._draw.after(tree.path(node))
            tokens, chances, distribution = rule.candidates(logits, row, draw, node, count, scored=self._scored)
            self.growth.extend(node, tokens, chances)
            if distribution is not None:
                tree.distributions[node] = distribution
