"""Sources that follow the target's hidden states through a text. Only the target can compute those.

A *feature* is what a head reads of one token: its taps, side by side.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from specrace.backends.base import Cache, ForwardInput
from specrace.backends.head_kit import HeadLayers, Rows
from specrace.speculation.drafters.source import ModelSource, RequestView, SourceSetup, TargetStep
from specrace.speculation.heads.head import HeadWeights

_MAX_WAITING = 16  # A feature takes more memory than its keys and values.
_FRESH_TOKENS = 128  # A head that has no record of a cached text reads at least this many of its last tokens.


class HeadSource(ModelSource):
    def __init__(self, weights: HeadWeights, setup: SourceSetup) -> None:
        super().__init__()
        self.name, self.taps = weights.spec.method, weights.spec.taps
        self.max_positions = setup.target.backend.max_positions
        self._kit = weights.kit


@dataclass
class LastFeature:
    feature: Rows = None
    target_cache: Cache | None = None
    by_node: dict[int, Rows] = field(default_factory=dict)  # The head notes here what it computed in this round.


class LastFeatureHead(HeadSource):
    """It reads only the feature of the last token that the target has computed."""

    def max_reuse(self, prefix: None, num_shared: int) -> int:
        return max(num_shared - 1, 0)

    def open(self, request: RequestView, prefix: None) -> LastFeature:
        return LastFeature()

    def observe(self, state: LastFeature, step: TargetStep) -> None:
        if rows := step.kept_rows:
            state.feature, state.target_cache = step.output.hidden[rows[-1:]].reshape(1, -1), step.cache


@dataclass
class Context:
    """The cache has a row for each of the text's first `num_stored` tokens, and the later tokens' features wait.

    The last feature always waits, since its row may depend on the next token, which differs if the text is reused.
    Tokens before `first` have no rows, because the target took them from a cache that the head has no record of.
    """

    cache: Cache
    num_stored: int = 0
    waiting: Rows = ()
    first: int = 0
    by_node: dict[int, Rows] = field(default_factory=dict)  # The head notes here what it computed in this round.
    slots: dict[int, int] = field(default_factory=dict)

    def cut(self, num_tokens: int) -> None:
        """Forget all later tokens, and the last round's guesses. If the text goes on elsewhere, start there."""
        if not self.first <= num_tokens <= self.num_stored + len(self.waiting):
            self.first, self.num_stored, self.waiting = num_tokens, num_tokens, ()
        self.num_stored = min(self.num_stored, num_tokens)
        self.waiting = self.waiting[: num_tokens - self.num_stored]
        self.cache.trim(self.num_stored - self.first)

    def chain(self, tokens: Sequence[int], logits_indices: Sequence[int] = ()) -> ForwardInput:
        """Return an input for rows that follow those in the cache."""
        start = len(self.cache)
        return ForwardInput(self.cache, tokens, range(start - 1, start - 1 + len(tokens)), logits_indices)

    def mark_stored(self) -> None:
        """All features that waited, or all but the last, now have their rows."""
        self.num_stored, self.waiting = self.num_stored + len(self.waiting) - 1, self.waiting[-1:]


class CachingHead(HeadSource):
    """It attends to a row for each token of the text. Rows of guesses are never kept, as their features are guessed."""

    _layers: HeadLayers

    def __init__(self, weights: HeadWeights, setup: SourceSetup) -> None:
        super().__init__(weights, setup)
        self._may_start_late = setup.may_remember  # Its guesses then depend on what was cached.

    @abstractmethod
    def _store(self, state: Context, features: Rows, text: Sequence[int]) -> None:
        """Append the rows for these features to the cache."""

    def max_reuse(self, prefix: Context | None, num_shared: int) -> int:
        if prefix is None or num_shared <= prefix.first:
            return max(num_shared - _FRESH_TOKENS, 0) if self._may_start_late else 0
        if num_shared > prefix.num_stored:
            return min(num_shared, prefix.num_stored + len(prefix.waiting))
        return max(num_shared - 1, 0)

    def open(self, request: RequestView, prefix: Context | None) -> Context:
        if prefix is None:
            return Context(self._layers.new_cache())
        return Context(prefix.cache.fork(), prefix.num_stored, prefix.waiting, prefix.first)

    def observe(self, state: Context, step: TargetStep) -> None:
        state.cut(step.start)
        if rows := step.kept_rows:
            features = step.output.hidden[rows].reshape(len(rows), -1)
            state.waiting = self._kit.join([state.waiting, features]) if len(state.waiting) else features
        if len(state.waiting) >= _MAX_WAITING:
            self._store(state, state.waiting[:-1], step.request.tokens)
            state.mark_stored()
            state.waiting = self._kit.join([state.waiting])  # A copy lets the other features go.

    def close(self, state: Context, request: RequestView) -> Context:
        return Context(state.cache, state.num_stored, state.waiting, state.first)
