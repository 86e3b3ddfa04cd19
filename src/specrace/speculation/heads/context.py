"""The draft sources that heads build on, which follow the target's hidden states through a text.

Only the target can compute those. A token's hidden state is here all its taps, side by side.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from specrace.backends.base import Cache, ForwardInput
from specrace.backends.head_ops import Rows
from specrace.speculation.drafters.source import Frontier, RequestView, TargetStep
from specrace.speculation.heads.head import MAX_STEPS, HeadSource

_MAX_WAITING = 16  # A hidden state takes more memory than its keys and values.
_FRESH_TOKENS = 128  # A head that has no record of a cached text reads at least this many of its last tokens.


@dataclass
class LastState:
    hidden: Rows = None
    target_cache: Cache | None = None
    by_node: dict[int, Rows] = field(default_factory=dict)  # The head notes here what it computed in this round.


class LastStateHead(HeadSource):
    """A head that reads only the hidden state of the last token that the target has computed."""

    def max_reuse(self, prefix: None, num_shared: int) -> int:
        return max(num_shared - 1, 0)

    def open(self, request: RequestView, prefix: None) -> LastState:
        return LastState()

    def observe(self, state: LastState, step: TargetStep) -> None:
        if rows := step.kept_rows:
            state.hidden, state.target_cache = step.output.hidden[rows[-1:]].reshape(1, -1), step.cache


@dataclass
class Context:
    """The cache has a row for each of the text's first `num_stored` tokens, and the later ones' hidden states wait.

    The last hidden state always waits, as its row may depend on the next token, which differs if the text is reused.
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
        """All hidden states that waited, or all but the last, now have their rows."""
        self.num_stored, self.waiting = self.num_stored + len(self.waiting) - 1, self.waiting[-1:]


class CachingHead(HeadSource):
    """A head that attends to a row for each token. Rows of guesses are dropped, as their hidden states are guessed."""

    @abstractmethod
    def _store(self, state: Context, hidden: Rows, text: Sequence[int]) -> None:
        """Append the rows for these hidden states to the cache."""

    def max_reuse(self, prefix: Context | None, num_shared: int) -> int:
        if prefix is None or num_shared <= prefix.first:
            # A head that starts late makes guesses that depend on what was cached.
            return max(num_shared - _FRESH_TOKENS, 0) if self._may_remember else 0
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
            hidden = step.output.hidden[rows].reshape(len(rows), -1)
            state.waiting = self.ops.join([state.waiting, hidden]) if len(state.waiting) else hidden
        if len(state.waiting) >= _MAX_WAITING:
            self._store(state, state.waiting[:-1], step.request.tokens)
            state.mark_stored()
            state.waiting = self.ops.join([state.waiting])  # A copy lets the other rows go.

    def close(self, state: Context, request: RequestView) -> Context:
        return Context(state.cache, state.num_stored, state.waiting, state.first)


class Level(NamedTuple):
    """Nodes of one tree that can be computed together, because their parents have been."""

    frontier: Frontier
    nodes: list[int]
    tokens: list[int]
    parents: list[int]


def last_states(frontiers: Sequence[Frontier], step: Callable[[list[Level]], tuple[Rows, Rows]]) -> list[list[Rows]]:
    """Return, for the nodes of each frontier that are not too deep, the states from which their logits follow.

    For each node, `step` returns that state, and the one that the node's children get through `by_node`. Where lookup
    has guessed ahead, a frontier holds both a node and its child, and so takes several steps.
    """
    states: dict[tuple[int, int], Rows] = {}
    for frontier in frontiers:
        if frontier.nodes[0] == 0:
            frontier.state.by_node.clear()
    while levels := [level for level in map(_next_level, frontiers) if level.nodes]:
        own, passed = step(levels)
        for row, (state, node) in enumerate((level.frontier.state, node) for level in levels for node in level.nodes):
            states[id(state), node], state.by_node[node] = own[row : row + 1], passed[row : row + 1]
    return [[states[key] for node in nodes if (key := (id(state), node)) in states] for state, _, _, nodes in frontiers]


def _next_level(frontier: Frontier) -> Level:
    done, tree = frontier.state.by_node, frontier.tree
    wanted = [node for node in frontier.nodes if node not in done and tree.depths[node] < MAX_STEPS]
    ready = [node for node in wanted if node == 0 or tree.parents[node] in done]
    return Level(frontier, ready, [tree.tokens[node] for node in ready], [tree.parents[node] for node in ready])
