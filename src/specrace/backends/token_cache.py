"""One model's KV cache for one sequence, together with the tokens that it holds."""

import bisect
from collections.abc import Sequence

from specrace.backends.base import Backend, Cache, ForwardInput

# A prefill chunk is long enough to use the weights well, and short enough to keep buffers small and Ctrl-C prompt.
PREFILL_CHUNK_TOKENS = 240


def common_prefix_length(first: list[int], second: list[int]) -> int:
    """Return the length of the longest common prefix. Comparing slices runs in C, unlike a loop over tokens."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


class TokenCache:
    """The cache holds the `committed` tokens, and after them any branches of guesses that may yet be rejected."""

    def __init__(self, backend: Backend, cache: Cache | None = None, committed: Sequence[int] = ()) -> None:
        self.cache = backend.new_cache() if cache is None else cache
        self.committed = list(committed)
        self._backend = backend
        self._branches: dict[tuple[int, int], int] = {}  # This maps a parent's slot and a token to the child's slot.

    @property
    def next_slot(self) -> int:
        return len(self.cache)

    def num_reusable(self, prefix: list[int]) -> int:
        """Return how many tokens of `prefix` a fork of this cache would already hold."""
        count, drafts = common_prefix_length(self.committed, prefix), self._backend.drafts
        # A model that takes only chains cannot roll back far, so it can reuse only all of a text.
        return count if drafts == "trees" or (drafts == "chains" and count == len(self.committed)) else 0

    def fork_for(self, text: Sequence[int]) -> "TokenCache":
        """Return a new cache with as much of `text` as this one holds, short of its last token."""
        if not (count := self.num_reusable(list(text[:-1]))):
            return TokenCache(self._backend)
        cache = self.cache.fork()
        cache.trim(count)
        return TokenCache(self._backend, cache, text[:count])

    def input_for(self, tokens: Sequence[int], parents: Sequence[int], logits_indices: Sequence[int]) -> ForwardInput:
        """Note these tokens as branches. The input must then go through a forward pass."""
        for slot, branch in enumerate(zip(parents, tokens, strict=True), self.next_slot):
            self._branches[branch] = slot
        # A target with a wider vocabulary can emit a token that its draft model lacks. Any stand-in will do.
        vocab_size = self._backend.vocab_size
        return ForwardInput(self.cache, [each if each < vocab_size else 0 for each in tokens], parents, logits_indices)

    def prefill_input(self, text: Sequence[int], max_tokens: int = PREFILL_CHUNK_TOKENS) -> ForwardInput:
        """Return the next uncomputed tokens of `text`. The last chunk asks for the logits of the text's last token."""
        start = len(self.committed)
        tokens = text[start : start + max_tokens]
        end = start + len(tokens)
        return self.input_for(tokens, range(start - 1, end - 1), [len(tokens) - 1] if end == len(text) else [])

    def commit(self, text: Sequence[int]) -> None:
        """Keep the branch that `text` took, and drop the others. Its last token stays out, as it is the next root."""
        slot, path = len(self.committed) - 1, []
        for position in range(len(self.committed), len(text) - 1):
            child = self._branches.get((slot, text[position]))
            if child is None:
                break
            slot = child
            path.append(text[position])
        self._branches.clear()
        if path:
            self.cache.keep(slot)
            self.committed += path
        else:
            self.cache.trim(len(self.committed))
