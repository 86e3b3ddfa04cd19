"""What the engine has computed for a text, and its reuse by other requests that start with the same tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from specrace.backends.base import Backend
from specrace.backends.native.disk_cache import DiskCache
from specrace.backends.token_cache import TokenCache, common_prefix_length
from specrace.speculation.drafters.source import SourceStates

PAGE_TOKENS = 32
_MAX_FINISHED = 32
_READ_PER_COMPUTED = 16  # At least this many tokens are read from the disk in the time that computing one takes.


@dataclass(eq=False)
class SequenceState:
    """The target's cache and the draft sources' states stay together, so they are reused and evicted together."""

    target: TokenCache
    sources: SourceStates = field(default_factory=dict)


class PrefixCache:
    """A new sequence starts as a fork of the one that shares the longest prefix with it.

    That may be a running sequence, as when one prompt gets several replies, or one of the last that have finished.
    `max_reuse` says how many of the shared tokens the draft sources can do without. If there is a `disk`, finished
    texts are stored there too, and it is asked when memory holds too little of a text.
    """

    def __init__(
        self,
        target: Backend,
        max_reuse: Callable[[SourceStates, int], int],
        *,
        is_enabled: bool,
        disk: DiskCache | None = None,
    ) -> None:
        self.disk = disk
        self._max_reuse = max_reuse
        self.is_enabled = is_enabled
        self.finished: list[SequenceState] = []  # The least recently used comes first.
        self._target = target
        self._running: list[SequenceState] = []

    def longest_match(self, text: Sequence[int]) -> tuple[int, SequenceState | None]:
        """Return how many tokens of the text need no prefill, and the sequence that holds them."""
        prefix = list(text[:-1])
        matches = [(self._num_reusable(each, prefix), each) for each in [*self._running, *self.finished]]
        return max(matches, key=lambda match: match[0], default=(0, None))

    def fork_for(self, text: Sequence[int]) -> tuple[TokenCache, SourceStates]:
        """Return a target cache to start `text` from, and the source states of the sequence that it was forked from."""
        num_shared, match = self.longest_match(text)
        if self.disk is not None:
            worth_reading = num_shared + max(PAGE_TOKENS, num_shared // _READ_PER_COMPUTED)
            if stored := self.disk.load(text, worth_reading, self._max_reuse({}, len(text) - 1)):
                return stored, {}
        if match is None:
            return self.empty()
        if 2 * num_shared > len(match.target.committed):
            self.finished.sort(key=lambda each: each is match)
        return match.target.fork_for(text[: num_shared + 1]), match.sources

    def empty(self) -> tuple[TokenCache, SourceStates]:
        return TokenCache(self._target), {}

    def add(self, sequence: SequenceState) -> None:
        if self.is_enabled:
            self._running.append(sequence)

    def finish(self, sequence: SequenceState) -> None:
        """Keep a sequence for reuse. Even if its request failed, its committed tokens are sound."""
        if sequence in self._running:
            self._running.remove(sequence)
            text = sequence.target.committed
            others = [each for each in self.finished if each.target.committed != text[: len(each.target.committed)]]
            self.finished = [*others, sequence][-_MAX_FINISHED:]
            if self.disk is not None:
                self.disk.save(sequence.target)

    def evict_to(self, num_bytes: float, bytes_for: Callable[[int], int]) -> None:
        """Drop finished sequences until they hold no more than this. Shared pages count once for each holder."""
        while (
            self.finished and sum(bytes_for(len(each.target.cache) + PAGE_TOKENS) for each in self.finished) > num_bytes
        ):
            del self.finished[0]

    def clear(self) -> None:
        self.finished, self._running = [], []

    def _num_reusable(self, sequence: SequenceState, prefix: list[int]) -> int:
        num_shared = common_prefix_length(sequence.target.committed, prefix)
        return sequence.target.num_reusable(prefix[: self._max_reuse(sequence.sources, num_shared)])
