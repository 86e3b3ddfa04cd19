"""A small model, as a source of candidates.

Expanded nodes stay in its cache as branches, so those that the target accepts need not be read again. It also keeps
track of what its calls cost and yield, so that a tree can tell whether another is worth making.
"""

import time
from collections.abc import Sequence

from specrace.backends.base import Backend, ForwardInput, Logits
from specrace.backends.token_cache import PREFILL_CHUNK_TOKENS, Context, Contexts
from specrace.speculation.tree import TokenTree
from specrace.speculation.trees.shape import Offer

_USUAL_OFFER = Offer(reach=0.75, price=0.1)  # for shapes that ignore the clock
_PROBE = Offer(reach=100, price=0)
_PROBING_SHARE = 0.01  # of the time, while the model does not pay
_MEMORY_TOKENS = 30


class DraftModel:
    def __init__(self, backend: Backend, target_vocab_size: int, *, reuses: bool = True) -> None:
        self.max_positions = backend.max_positions
        self.contexts = Contexts(backend, reuses=reuses)
        self.pays = True
        self.call_s = 0.0
        self.reach = _USUAL_OFFER.reach
        self._backend = backend
        self._vocab_size = target_vocab_size
        self._num_judged = 2
        self._token_s = 0.0  # to read one, when catching up
        self._last_call = 0.0
        self._probe_hit = False

    def catch_up(self, context: Context, text: Sequence[int], max_unread: int) -> None:
        while (num_unread := len(text) - len(context.settled)) > max(max_unread, 1):
            started, feed = time.perf_counter(), context.read(text, min(num_unread - 1, PREFILL_CHUNK_TOKENS))
            self._backend.score([feed])
            context.settle(text)
            if len(feed.tokens) >= 32:
                self._token_s = (time.perf_counter() - started) / len(feed.tokens)

    def score(self, feeds: Sequence[ForwardInput]) -> Sequence[Logits]:
        return self._backend.score(feeds, self._vocab_size)

    def offer(self, tokens_per_s: float | None, num_requests: int) -> Offer:
        """The terms of a call whose cost some requests share."""
        if tokens_per_s is None:
            return _USUAL_OFFER
        offer = Offer(self.reach, self.call_s * tokens_per_s / num_requests)
        self.pays = offer.reach > offer.price
        return offer

    def probe(self, num_unread: int) -> Offer | None:
        """An offer that no tree refuses, if it is time to check whether the model has become worth calling."""
        cost_s = self.call_s + num_unread * (self._token_s or self.call_s / 20)
        is_due = self._probe_hit or (time.perf_counter() - self._last_call) * _PROBING_SHARE > cost_s
        return _PROBE if is_due else None

    def note_call(self, elapsed_s: float) -> None:
        self._last_call = time.perf_counter()
        if elapsed_s < self.call_s / 2 or not self.call_s:  # noise only ever adds time
            self.call_s = elapsed_s
        self.call_s += (min(elapsed_s, 2 * self.call_s) - self.call_s) / 8

    def note_outcome(self, *, hit: bool) -> None:
        """Whether the target's token was among the first two candidates of a node."""
        self._num_judged = min(self._num_judged + 1, _MEMORY_TOKENS)
        self.reach += (hit - self.reach) / self._num_judged
        self._probe_hit = hit and self.reach < 0.5


class Branches:
    """Where the nodes of one growing tree lie in the draft model's cache."""

    def __init__(self, context: Context, text: Sequence[int]) -> None:
        self._context = context
        self._text = text
        self._slots: dict[int, int] = {}

    def feed(self, tree: TokenTree, nodes: Sequence[int]) -> ForwardInput:
        """Ask for the logits of these nodes. The root brings along any tokens that the model has yet to read."""
        start = self._context.next_slot
        tokens = list(self._text[start:-1]) if nodes[0] == 0 else []
        num_unread, parents = len(tokens), list(range(start - 1, start - 1 + len(tokens)))
        for slot, node in enumerate(nodes, start + num_unread):
            self._slots[node] = slot
            tokens.append(tree.tokens[node])
            parents.append(self._slots[tree.parents[node]] if node else slot - 1)
        return self._context.feed(tokens, parents, range(num_unread, len(tokens)))
