"""What a model has read of a text, and the reuse of it by other requests."""

import bisect
import weakref
from collections.abc import Sequence

from specrace.backends.base import Backend, Cache, ForwardInput

# Long enough to use the weights well, and short enough to keep buffers small and Ctrl-C prompt.
PREFILL_CHUNK_TOKENS = 240
PAGE_TOKENS = 32
_MAX_KEPT = 32


def common_prefix_length(first: list[int], second: list[int]) -> int:
    """Of their longest common start. Slices are compared in C, which a loop over tokens is not."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


class Context:
    """A cache, with the tokens that it holds: `settled` ones, then branches that may yet turn out wrong."""

    def __init__(self, cache: Cache, settled: list[int], vocab_size: int) -> None:
        self.cache = cache
        self.settled = settled
        self._vocab_size = vocab_size
        self._branches: dict[tuple[int, int], int] = {}  # slots, by parent slot and token

    @property
    def next_slot(self) -> int:
        return len(self.cache)

    def feed(self, tokens: Sequence[int], parents: Sequence[int], wanted: Sequence[int]) -> ForwardInput:
        for slot, branch in enumerate(zip(parents, tokens, strict=True), self.next_slot):
            self._branches[branch] = slot
        # A target with a wider vocabulary can emit a token that its draft model lacks. Any stand-in will do.
        known = [token if token < self._vocab_size else 0 for token in tokens]
        return ForwardInput(self.cache, known, parents, wanted)

    def read(self, text: Sequence[int], max_tokens: int = PREFILL_CHUNK_TOKENS) -> ForwardInput:
        """ForwardInput the next unread tokens of `text`. The logits of its last token are wanted, once that is reached."""
        start = len(self.settled)
        tokens = text[start : start + max_tokens]
        end = start + len(tokens)
        return self.feed(tokens, range(start - 1, end - 1), [len(tokens) - 1] if end == len(text) else [])

    def settle(self, text: Sequence[int]) -> None:
        """Keep the branch that `text` took, and drop the others. Its last token stays unread: it is the next root."""
        slot, path = len(self.settled) - 1, []
        for position in range(len(self.settled), len(text) - 1):
            child = self._branches.get((slot, text[position]))
            if child is None:
                break
            slot = child
            path.append(text[position])
        self._branches.clear()
        if path:
            self.cache.keep(slot)
            self.settled += path
        else:
            self.cache.trim(len(self.settled))


class Contexts:
    """Opens one model's contexts. It is also the prefix cache: a new one starts from whichever shares the most with it.

    That may be one that is still open, as for several replies to one prompt, or one of the last that were closed.
    """

    def __init__(self, backend: Backend, *, reuses: bool = True) -> None:
        self._backend = backend
        self.reuses = reuses
        self._open: weakref.WeakSet[Context] = weakref.WeakSet()
        self._kept: list[Context] = []  # the least recently used first

    def closest(self, text: Sequence[int]) -> tuple[int, Context | None]:
        """How many of the text's tokens need not be read, and where they are."""
        start = list(text[:-1])
        shares = [(self._num_shared(each, start), each) for each in [*self._open, *self._kept] if self.reuses]
        return max(shares, key=lambda pair: pair[0], default=(0, None))

    def open(self, text: Sequence[int]) -> Context:
        num_shared, source = self.closest(text)
        cache = source.cache.fork() if source is not None and num_shared else self._backend.new_cache()
        cache.trim(num_shared)
        if source in self._kept and 2 * num_shared > len(source.settled):
            self._kept.sort(key=lambda each: each is source)
        context = Context(cache, list(text[:num_shared]), self._backend.vocab_size)
        self._open.add(context)
        return context

    def close(self, context: Context) -> None:
        """Whatever cut a request short, its settled tokens are sound, and `open` uses no others."""
        self._open.discard(context)
        if self.reuses:
            others = [each for each in self._kept if each.settled != context.settled[: len(each.settled)]]
            self._kept = [*others, context][-_MAX_KEPT:]

    def limit(self, num_tokens: float) -> None:
        """Forget closed contexts until they hold no more. Shared pages count once for each."""
        while self._kept and sum(len(each.cache) + PAGE_TOKENS for each in self._kept) > num_tokens:
            del self._kept[0]

    def clear(self) -> None:
        self._kept = []
        self._open.clear()

    def _num_shared(self, context: Context, text: list[int]) -> int:
        count, drafts = common_prefix_length(context.settled, text), self._backend.drafts
        return count if drafts == "trees" or (drafts == "chains" and count == len(context.settled)) else 0
