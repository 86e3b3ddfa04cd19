"""What a model has read of a text, and the reuse of it by the next request."""

import bisect
from collections.abc import Sequence

from specrace.backends.contract import Backend, Cache, Feed

# Long enough to use the weights well, and short enough to keep buffers small and Ctrl-C prompt.
PROMPT_CHUNK_TOKENS = 240


def common_length(first: list[int], second: list[int]) -> int:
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

    def feed(self, tokens: Sequence[int], parents: Sequence[int], wanted: Sequence[int]) -> Feed:
        for slot, branch in enumerate(zip(parents, tokens, strict=True), self.next_slot):
            self._branches[branch] = slot
        # A target with a wider vocabulary can emit a token that its draft model lacks. Any stand-in will do.
        known = [token if token < self._vocab_size else 0 for token in tokens]
        return Feed(self.cache, known, parents, wanted)

    def read(self, text: Sequence[int], max_tokens: int = PROMPT_CHUNK_TOKENS) -> Feed:
        """Feed the next unread tokens of `text`. The logits of its last token are wanted, once that is reached."""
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
    """Opens one model's contexts. The last one to close is kept, so a chat's next turn reads only what is new."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._last: Context | None = None

    def open(self, text: Sequence[int]) -> Context:
        last, num_shared = self._last, 0
        if last is not None:
            num_shared = common_length(last.settled, list(text[:-1]))
            drafts = self._backend.drafts
            if drafts == "none" or (drafts == "chains" and num_shared < len(last.settled)):
                num_shared = 0  # its state cannot go back that far
            if 2 * num_shared < len(last.settled):
                self._last = None  # the subject has changed, so the memory is better spent on the new one
        cache = last.cache.fork() if last is not None and num_shared else self._backend.new_cache()
        cache.trim(num_shared)
        return Context(cache, list(text[:num_shared]), self._backend.vocab_size)

    def close(self, context: Context) -> None:
        """Whatever cut a request short, its settled tokens are sound, and `open` uses no others."""
        self._last = context

    def clear(self) -> None:
        self._last = None
