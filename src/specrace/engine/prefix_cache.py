"""What the engine has computed for a text, and its reuse by other requests that start with the same tokens.

A client can see how much of its prompt was reused, from the count or from the time. If each matching token counted, it
could find another client's text by trying one token after another. So a request reuses only the whole pages that it
shares with a text, or all of that text's prompt or reply. Requests of different scopes share nothing.

Eviction follows GreedyDual (Young 1994). A text's priority is the number of tokens that only it holds, plus the value
of a clock at its last use. The lowest goes first, and the clock advances to that priority. So a long text outlasts many
short ones, and yet goes in the end if nobody uses it.
"""

import bisect
import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from specrace.backends.base import num_ready
from specrace.backends.model import Model
from specrace.backends.token_cache import (
    PAGE_TOKENS,
    UNCOMMITTED_TOKENS,
    DiskCache,
    TokenCache,
    common_prefix_length,
    whole_pages,
)
from specrace.engine.budget import CacheBudget
from specrace.engine.scoring import PromptScores
from specrace.speculation.drafters.source import SourceStates
from specrace.speculation.drafters.tree_drafter import TreeDrafter

_READ_PER_COMPUTED = 16  # At least this many tokens are read from the disk in the time that computing one takes.
_TEXTS_PER_EXTRA_EVICTION = 32
_CANDIDATES_PER_PREFIX = 4  # The texts that hold a prefix differ only in their snapshots and in their sources' states.


@dataclass(eq=False)
class SequenceState:
    """The target's cache and the draft sources' states stay together, so they are reused and evicted together."""

    target: TokenCache
    sources: SourceStates = field(default_factory=dict)
    scope: str | None = None
    ends: set[int] = field(default_factory=set)  # A prompt or a reply ended after each of these numbers of tokens.
    pages: list[object] = field(default_factory=list)  # Sequences that share a page have the same object for it.
    scores: PromptScores | None = None  # It has them if its prompt was scored.

    def can_serve(self, wanted: PromptScores | None) -> bool:
        return wanted is None or (self.scores is not None and self.scores.num_top >= wanted.num_top)

    def num_shown(self, num_shared: int) -> int:
        """Return how many tokens a request may reuse, if it starts with this many of the sequence's."""
        return max([whole_pages(num_shared), *(end for end in self.ends if end <= num_shared)])

    def first_pages(self, num_tokens: int) -> list[object]:
        self.pages += [object() for _ in range(len(self.pages), num_tokens // PAGE_TOKENS)]
        return self.pages[: num_tokens // PAGE_TOKENS]


class Match(NamedTuple):
    num_reusable: int = 0  # The target need not compute this many tokens. Some models cannot go back to `num_shown`.
    num_shown: int = 0
    sequence: SequenceState | None = None


class PrefixCache:
    """A new sequence starts as a fork of the one that saves it the most work.

    That may be a running sequence, as when one prompt gets several replies, or one that has finished. The drafter says
    how many of the shared tokens its sources can do without. If there is a `disk`, finished texts are stored there too,
    and it is asked when memory holds too little of a text.
    """

    def __init__(self, target: Model, drafter: TreeDrafter, budget: CacheBudget, disk: DiskCache | None) -> None:
        self.disk = disk
        self._target = target.backend
        self._drafter = drafter
        self._bytes_for = budget.bytes_for
        self._end_of_turn_ids = target.chat_eos_token_ids
        self._page_bytes = PAGE_TOKENS * target.backend.cache_size.per_token
        self.clear()

    def clear(self) -> None:
        self.finished: dict[SequenceState, int] = {}  # Each has the value of the clock at its last use.
        self._running: list[SequenceState] = []
        self._by_prefix: dict[int, dict[SequenceState, None]] = {}
        self._clock = 0
        # The bytes and the pages cover the finished sequences, and any that were replaced since the last eviction.
        self.num_bytes = 0
        self._pages: set[object] = set()

    def fork_for(
        self, text: Sequence[int], scope: str | None = "", scores: PromptScores | None = None
    ) -> tuple[TokenCache, Match]:
        """Return a target cache to start `text` from, and the match that it was forked from.

        With `scores`, only scored tokens are reused, and it gets a row for each. The disk has none.
        """
        if scope is None:
            return TokenCache(self._target), Match()
        text = list(text)
        candidates = [*(other for other in self._running if other.scope == scope), *self._finished_like(text, scope)]
        matches = [self._match(sequence, text, scores) for sequence in candidates]
        match = max(matches, key=lambda match: (match.num_reusable, match.num_shown), default=Match())
        if self.disk is not None and scores is None:
            worth_reading = match.num_reusable + max(PAGE_TOKENS, match.num_reusable // _READ_PER_COMPUTED)
            if stored := self.disk.load(text, scope, worth_reading, self._drafter.max_reuse({}, len(text) - 1)):
                return stored, Match()
        if match.sequence is None or not match.num_shown:
            return TokenCache(self._target), Match()
        if match.sequence in self.finished and 2 * match.num_reusable > len(match.sequence.target.computed):
            self.finished[match.sequence] = self._clock
        fork = match.sequence.target.fork_for(text[: match.num_reusable + 1])
        if scores is not None and match.sequence.scores is not None and fork.computed:
            scores.copy_from(match.sequence.scores, len(fork.computed))
        _, num_shown, deepest = max(matches, key=lambda match: match.num_shown)
        if deepest is not None and (num_shown not in deepest.ends or match.num_reusable + PAGE_TOKENS < num_shown):
            self.expect_fork(fork, num_shown, scores)
        return fork, match

    def expect_fork(self, cache: TokenCache, num_shown: int, scores: PromptScores | None) -> None:
        """Texts part ways after this many of the cache's tokens, so more are likely to."""
        # Scoring needs the logits of the last shared token, and a head the hidden states of the last one that is left.
        num_recomputed = (scores is not None) + bool(self._drafter.taps)
        cache.keep_snapshot_at(whole_pages(num_shown - num_recomputed))

    def add(self, sequence: SequenceState, prompt: Sequence[int], match: Match) -> None:
        """Let other requests reuse a sequence that was started from this match."""
        if sequence.scope is None:
            return
        if match.sequence is not None:
            sequence.ends = {end for end in match.sequence.ends if end <= match.num_shown}
            sequence.pages = match.sequence.first_pages(match.num_reusable)
        sequence.ends.add(len(prompt))
        if sequence.scores is not None:  # The options of a question part near its end.
            self.expect_fork(sequence.target, whole_pages(len(prompt) - UNCOMMITTED_TOKENS), sequence.scores)
        if turn_ends := [end for end, token in enumerate(prompt, 1) if token in self._end_of_turn_ids]:
            # Many chats share their system prompt.
            self.expect_fork(sequence.target, whole_pages(turn_ends[0]), sequence.scores)
            if turn_ends[-1] >= len(prompt) - UNCOMMITTED_TOKENS:  # The next turn may open this reply in another way.
                sequence.ends.add(turn_ends[-1])
        self._running.append(sequence)

    def finish(self, sequence: SequenceState) -> None:
        """Keep a sequence for reuse. Even if its request failed, its computed tokens are sound."""
        if sequence not in self._running:
            return
        self._running.remove(sequence)
        cache, text, scope = sequence.target, sequence.target.computed, sequence.scope
        assert scope is not None
        sequence.ends = {min(end, len(text)) for end in sequence.ends} | {len(text)}
        if (held_twice := self._target.cache_size.held_twice) and len(text) >= held_twice.start:
            sequence.pages = []  # Under LongRoPE it may have computed the pages that it inherited anew.
        sequence.first_pages(len(text))
        if sequence.scores is not None:  # An unfinished prefill has scored a token that is not in the text.
            sequence.scores.copy_from(sequence.scores, max(len(text) - 1, 0))
        for earlier in self._finished_like(text, scope, sequence.ends):
            length = len(earlier.target.computed)
            if cache.num_reusable(earlier.target.computed) == length <= num_ready(cache.cache, length):
                sequence.ends |= earlier.ends
                kept = filter(None, [sequence.scores, earlier.scores])
                sequence.scores = max(kept, key=lambda scores: scores.rows.shape, default=None)
                self._drop(earlier)
        self.num_bytes += self._own_bytes(sequence) + self._page_bytes * len(set(sequence.pages) - self._pages)
        self._pages.update(sequence.pages)
        self.finished[sequence] = self._clock
        for key in _keys(text, scope, sequence.ends):
            self._by_prefix.setdefault(key, {})[sequence] = None
        if self.disk is not None:
            self.disk.save(cache, scope)

    def evict_to(self, num_bytes: float, *, bytes_if_alone: float) -> None:
        """Drop finished sequences until they fit in `num_bytes`, or one is left that fits in `bytes_if_alone`."""

        def is_too_large() -> bool:
            return bool(self.finished) and self.num_bytes > (num_bytes if len(self.finished) > 1 else bytes_if_alone)

        def priority(sequence: SequenceState) -> int:
            num_shared_pages = bisect.bisect_left(sequence.pages, True, key=lambda page: num_holders[page] == 1)
            return self.finished[sequence] + len(sequence.target.computed) - PAGE_TOKENS * num_shared_pages

        if not is_too_large():
            return
        num_holders = Counter(itertools.chain.from_iterable(sequence.pages for sequence in self.finished))
        self.num_bytes = sum(map(self._own_bytes, self.finished)) + self._page_bytes * len(num_holders)
        # Counting takes time, so a cache of many texts drops a few more than it must.
        num_extra = len(self.finished) // _TEXTS_PER_EXTRA_EVICTION if is_too_large() else 0
        queue = sorted((priority(sequence), order, sequence) for order, sequence in enumerate(self.finished))
        while queue and (is_too_large() or num_extra):
            queued_priority, order, victim = heapq.heappop(queue)
            if priority(victim) > queued_priority:  # The others that held its pages have gone.
                heapq.heappush(queue, (priority(victim), order, victim))
                continue
            num_extra -= not is_too_large()
            self._clock = max(self._clock, queued_priority)
            self._drop(victim)
            num_holders.subtract(victim.pages)
            num_freed_pages = sum(not num_holders[page] for page in victim.pages)
            self.num_bytes -= self._own_bytes(victim) + self._page_bytes * num_freed_pages
        self._pages = set(+num_holders)

    def _match(self, sequence: SequenceState, text: list[int], wanted: PromptScores | None) -> Match:
        num_shown = sequence.num_shown(common_prefix_length(sequence.target.computed, text))
        num_usable = min(num_shown, len(text) - 1, num_ready(sequence.target.cache, len(text)))
        if wanted is not None:
            num_scored = len(sequence.scores.rows) if sequence.scores and sequence.can_serve(wanted) else 0
            num_usable = min(num_usable, max(num_shown - 1, 0), num_scored)
        num_wanted = self._drafter.max_reuse(sequence.sources, num_usable)
        return Match(sequence.target.num_reusable(text[:num_wanted]), num_shown, sequence)

    def _finished_like(self, text: list[int], scope: str, ends: Iterable[int] = ()) -> list[SequenceState]:
        """Return the latest finished sequences that may hold a prefix of the text, up to its pages or to these ends."""
        num_known = PAGE_TOKENS * sum(key in self._by_prefix for key in _keys(text, scope, ()))
        keys = _keys(text, scope, [*ends, *range(num_known + 1, min(num_known + PAGE_TOKENS, len(text) + 1))])
        latest = (itertools.islice(reversed(self._by_prefix.get(key, {})), _CANDIDATES_PER_PREFIX) for key in keys)
        return [other for other in dict.fromkeys(itertools.chain.from_iterable(latest)) if other.scope == scope]

    def _drop(self, sequence: SequenceState) -> None:
        for key in _keys(sequence.target.computed, sequence.scope, sequence.ends):
            self._by_prefix.setdefault(key, {}).pop(sequence, None)
            if not self._by_prefix[key]:
                del self._by_prefix[key]
        del self.finished[sequence]

    def _own_bytes(self, sequence: SequenceState) -> int:
        """Count all that a sequence holds, but for the target's full pages. A cache may have a page to spare."""
        num_bytes = self._bytes_for(len(sequence.target.cache) + 2 * PAGE_TOKENS)
        num_bytes += sequence.scores.rows.nbytes + sequence.scores.ranks.nbytes if sequence.scores else 0
        return num_bytes - self._page_bytes * len(sequence.pages)


def _keys(text: list[int], scope: str | None, ends: Iterable[int]) -> list[int]:
    """Return a hash for each prefix of the text that ends with a page, or at one of the `ends`."""
    keys = [hash(scope)]
    for end in range(PAGE_TOKENS, len(text) + 1, PAGE_TOKENS):
        keys.append(hash((keys[-1], *text[end - PAGE_TOKENS : end])))
    return keys[1:] + [hash((keys[end // PAGE_TOKENS], *text[whole_pages(end) : end])) for end in ends]
