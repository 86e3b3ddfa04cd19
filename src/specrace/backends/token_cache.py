"""One model's KV cache for one sequence, together with the tokens that it holds.

A cache with sliding-window or recurrent layers cannot be cut back to an earlier prefix. So forks of it are kept as
snapshots, after the chunks of a prompt. They share memory with it until it moves on. A prompt is committed only in
whole pages, so that each snapshot can be cut back to the end of a page.
"""

import bisect
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

from specrace.backends.base import Backend, Cache, CacheSize, ForwardInput, expect_length

# A prefill chunk is long enough to use the weights well, and short enough to keep buffers small and Ctrl-C prompt.
PREFILL_CHUNK_TOKENS = 240
PAGE_TOKENS = 32
# A prompt's last tokens stay uncommitted, as a chat's next turn often writes the reply's opening in another way.
UNCOMMITTED_TOKENS = 16
_MAX_SNAPSHOTS = 4
_WINDOW_MARGIN = 128  # A window's pages also hold the uncommitted tokens, and parts of two pages.


def whole_pages(num_tokens: int) -> int:
    """Round a number of tokens down to whole pages."""
    return num_tokens - num_tokens % PAGE_TOKENS


def cache_bytes(size: CacheSize, num_tokens: int) -> int:
    """Return about the most memory that a `TokenCache` of this length takes, with its snapshots."""
    num_copies = 1 + _max_snapshots(num_tokens)
    window_tokens = min(num_tokens, num_copies * (size.window + _WINDOW_MARGIN))
    full_tokens = size.most_tokens_held(num_tokens)
    return size.per_token * full_tokens + size.per_window_token * window_tokens + size.fixed * num_copies


def _max_snapshots(num_tokens: int) -> int:
    return min(_MAX_SNAPSHOTS, 2 + num_tokens // PREFILL_CHUNK_TOKENS)


def common_prefix_length(first: list[int], second: list[int]) -> int:
    """Return the length of the longest common prefix. Comparing slices runs in C, unlike a loop over tokens."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


class TokenCache:
    """The cache holds the `computed` tokens, and after them any branches of guesses that may yet be rejected."""

    def __init__(self, backend: Backend, cache: Cache | None = None, computed: Sequence[int] = ()) -> None:
        self.cache = backend.new_cache() if cache is None else cache
        self.computed = list(computed)
        self._backend = backend
        self._branches: dict[tuple[int, int], int] = {}  # The child's slot, by its parent's slot and its token.
        self._snapshots: list[Cache] = []  # Each holds a prefix of the computed tokens, and the shortest comes first.
        self._fork_points: set[int] = set()  # Other texts are likely to part from this one after so many tokens.
        self._is_prefilling = False

    @classmethod
    def restored(cls, backend: Backend, cache: Cache, text: Sequence[int]) -> "TokenCache":
        """Adopt a cache that holds this text. It keeps a snapshot, as if it had just prefilled it."""
        adopted = cls(backend, cache, text)
        if backend.cache_size.is_sliding_or_recurrent:
            adopted._take_snapshot()
        return adopted

    @property
    def next_slot(self) -> int:
        return len(self.cache)

    def num_reusable(self, prefix: list[int]) -> int:
        """Return how many tokens of `prefix` a fork of this cache would already hold."""
        count, drafts = common_prefix_length(self.computed, prefix), self._backend.draft_support
        # A model that takes only chains cannot roll back far, so it can reuse only all of a text.
        if drafts != "trees":
            return count if drafts == "chains" and count == len(self.computed) else 0
        return max(_reach(cache, count) for cache in [self.cache, *self._snapshots])

    def fork_for(self, text: Sequence[int]) -> "TokenCache":
        """Return a new cache with as much of `text` as this one holds, short of its last token."""
        if not (count := self.num_reusable(list(text[:-1]))):
            return TokenCache(self._backend)
        cache = next(held for held in [self.cache, *self._snapshots] if _reach(held, count) == count).fork()
        cache.trim(count)
        fork = TokenCache(self._backend, cache, text[:count])
        fork._snapshots = [snapshot for snapshot in self._snapshots if len(snapshot) <= count]
        fork._fork_points = {length for length in self._fork_points if length <= count}
        return fork

    def keep_snapshot_at(self, length: int) -> None:
        """Take a snapshot when the prefill gets to this length, and keep it in preference to others."""
        if self._backend.cache_size.is_sliding_or_recurrent and length >= max(len(self.computed), 1):
            self._fork_points.add(length)
            if length == len(self.computed) and length not in map(len, self._snapshots):
                self._take_snapshot()

    def forks(self) -> list[Cache]:
        """Return forks of the snapshots and of the cache. Each holds a prefix of the computed tokens, and no more."""
        forks = [cache.fork() for cache in [*self._snapshots, self.cache] if _reach(cache, len(self.computed))]
        for fork in forks:
            fork.trim(min(len(fork), len(self.computed)))
        return forks

    def input_for(self, tokens: Sequence[int], parents: Sequence[int], logits_indices: Sequence[int]) -> ForwardInput:
        """Note these tokens as branches. The input must then go through a forward pass."""
        for slot, branch in enumerate(zip(parents, tokens, strict=True), self.next_slot):
            self._branches[branch] = slot
        # A target with a wider vocabulary can emit a token that its draft model lacks. Any stand-in will do.
        vocab_size = self._backend.vocab_size
        return ForwardInput(
            self.cache, [token if token < vocab_size else 0 for token in tokens], parents, logits_indices
        )

    def prefill_input(self, text: Sequence[int], max_tokens: int = PREFILL_CHUNK_TOKENS) -> ForwardInput:
        """Return the next uncomputed tokens of `text`. The last chunk asks for the logits of the text's last token."""
        start, commit_end = len(self.computed), whole_pages(len(text) - UNCOMMITTED_TOKENS)
        end = min(start + max_tokens, len(text), *(point for point in self._fork_points if start < point < commit_end))
        logits_indices = [end - start - 1] if end == len(text) else []
        chunk = self.input_for(text[start:end], range(start - 1, end - 1), logits_indices)
        self._is_prefilling = True
        expect_length(self.cache, len(text))
        return chunk._replace(num_committed=max(0, min(whole_pages(end), commit_end) - start))

    def commit(self, text: Sequence[int]) -> None:
        """Keep the branch that `text` took, and drop the others. Its last token stays out, as it is the next root."""
        slot, path = len(self.computed) - 1, []
        for position in range(len(self.computed), len(text) - 1):
            child = self._branches.get((slot, text[position]))
            if child is None:
                break
            slot = child
            path.append(text[position])
        self._branches.clear()
        needs_snapshot = self._is_prefilling and self._backend.cache_size.is_sliding_or_recurrent
        if path and not needs_snapshot:
            self.cache.keep(slot)
        else:  # A prompt lies in place already, and keeping it would commit tokens that may still be rolled back.
            self.cache.trim(len(self.computed) + len(path))
        self.computed += path  # Only after the move, so that Ctrl-C cannot leave tokens that the cache lacks.
        if needs_snapshot:
            self._take_snapshot()
        self._is_prefilling = False

    def _take_snapshot(self) -> None:
        """If that makes too many, drop the one that saves the least for its age, so that they crowd near the end.

        Those at which other texts part from this one go last.
        """
        snapshots, length = [*self._snapshots, self.cache.fork()], len(self.cache)
        while len(snapshots) > _max_snapshots(length):
            lengths = [0, *map(len, snapshots[:-1])]
            worth = [
                (self._holds_fork_point(snapshot), (end - start) / (length - end + PREFILL_CHUNK_TOKENS))
                for snapshot, (start, end) in zip(snapshots, itertools.pairwise(lengths), strict=False)
            ]
            del snapshots[worth.index(min(worth))]
        self._snapshots = snapshots

    def _holds_fork_point(self, snapshot: Cache) -> bool:
        return any(_reach(snapshot, point) == point for point in self._fork_points)


class DiskCache(Protocol):
    """The prefix cache on disk. A file that cannot be read or written costs time, and nothing else."""

    def load(self, text: Sequence[int], scope: str, min_length: int, max_length: int) -> TokenCache | None:
        """Return a cache with the longest prefix of the text that this scope has stored, if its length is in range."""

    def save(self, tokens: TokenCache, scope: str) -> None:
        """Store a text in the background."""

    def flush(self) -> None:
        """Wait until all texts are stored."""


@runtime_checkable
class DiskCacheBackend(Protocol):
    def open_disk_cache(self, folder: Path, max_bytes: float) -> DiskCache | None:
        """Return None if the model's files changed while they were read, so that nothing identifies its weights."""


def _reach(cache: Cache, count: int) -> int:
    """Return the most slots, up to `count`, that the cache can be cut back to."""
    count = min(count, len(cache))
    return count if count >= cache.min_slots else 0
