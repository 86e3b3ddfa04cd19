"""The public `Drafter`, which proposes whole trees, and the adapter that makes a draft source of one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from specrace.errors import SpecraceError
from specrace.speculation.drafters.source import DraftSource, RequestView, TargetStep
from specrace.speculation.planner.acceptance_model import AcceptanceModel, Evidence, Feature
from specrace.speculation.tree import TokenTree


@dataclass(frozen=True)
class DraftRequest:
    """A snapshot of a request, which the engine makes for each call of a `Drafter`. It stays valid afterwards."""

    id: int  # It is the same throughout the request.
    tokens: tuple[int, ...]  # This is the prompt, and the output so far.
    num_prompt_tokens: int
    prediction: tuple[int, ...]  # The user expects this output. It is often empty.


@dataclass(frozen=True)
class Budget:
    """The largest tree that a round can use. The engine drops guesses that are too deep, and then the latest added."""

    max_guesses: int
    max_depth: int


class Drafter(ABC):
    """Subclass this to supply guesses of your own. Only `propose` is required. One thread calls it at a time."""

    def start(self, request: DraftRequest) -> None:  # noqa: B027
        """A request begins, or begins again after it was preempted."""

    @abstractmethod
    def propose(self, requests: Sequence[DraftRequest], budgets: Sequence[Budget]) -> Sequence[TokenTree]:
        """Return a tree for each request, rooted at its last token. The engine copies the trees and never changes them.

        Rounds without a draft may have passed since the last call.
        """

    def commit(self, request: DraftRequest) -> None:  # noqa: B027
        """The tokens of the round that was just drafted have been added to the request."""

    def finish(self, request: DraftRequest) -> None:  # noqa: B027
        """A request has ended, failed, been abandoned or been preempted."""

    def clear_cache(self) -> None:  # noqa: B027
        """Forget what was kept from finished requests."""


# A user's drafter states no confidence, so a guess is judged by its place in the tree.
_FEATURES = [Feature(weight, weight, deviation) for weight, deviation in [(0.7, 1), (-0.7, 1), (-1, 0.5), (0.3, 0.7)]]
_IS_FIRST, _IS_LATER, _LOG_RANK, _FOLLOWS_A_GUESS = _FEATURES


class UserDrafterSource(DraftSource):
    """The user chooses the shape of these trees, so this source works alone, and not through a tree builder."""

    def __init__(self, drafter: Drafter, vocab_size: int, *, branches: bool) -> None:
        self.name = type(drafter).__name__
        self._drafter = drafter
        self._branches = branches
        self._vocabulary = range(vocab_size)
        self._acceptance = AcceptanceModel(_FEATURES)

    def open(self, request: RequestView, prefix: None) -> list[TokenTree]:
        """The state holds the proposed tree while that awaits its outcome."""
        self._drafter.start(_public(request))
        return []

    def propose(
        self, states: Sequence[list[TokenTree]], requests: Sequence[RequestView], budgets: Sequence[Budget]
    ) -> list[TokenTree]:
        proposed = self._drafter.propose(list(map(_public, requests)), budgets)
        is_sound = isinstance(proposed, Sequence) and all(isinstance(tree, TokenTree) for tree in proposed)
        if not is_sound or len(proposed) != len(requests):
            raise SpecraceError("the drafter's propose() must return a list with one TokenTree per request")
        trees = [self._with_chances(self._within(*pair)) for pair in zip(budgets, proposed, strict=True)]
        for state, request, tree in zip(states, requests, trees, strict=True):
            tree.tokens[0], state[:] = request.tokens[-1], [tree]
        return trees

    def observe(self, state: list[TokenTree], step: TargetStep) -> None:
        if step.was_drafted:
            tree = state.pop()
            for node, token in tree._walk(step.request.tokens[step.start + 1 :]):
                self._acceptance.learn(_evidence(tree, node), token)
            self._drafter.commit(_public(step.request))

    def close(self, state: list[TokenTree], request: RequestView) -> None:
        self._drafter.finish(_public(request))

    def clear(self) -> None:
        self._drafter.clear_cache()

    def _within(self, budget: Budget, tree: TokenTree) -> TokenTree:
        nodes = [node for node in range(1, len(tree)) if tree.depths[node] <= budget.max_depth]
        if not self._branches:
            nodes = [node for node in nodes if node == min(tree.children[tree.parents[node]].values())]
        return tree._subtree([node for node in nodes if tree.tokens[node] in self._vocabulary][: budget.max_guesses])

    def _with_chances(self, tree: TokenTree) -> TokenTree:
        tree._weights = [1.0] + [0.0] * (len(tree) - 1)
        for node, children in enumerate(tree.children):
            for token, chance in zip(*self._acceptance.rank(_evidence(tree, node)), strict=True):
                tree._weights[children[token]] = tree._weights[node] * chance
        return tree


def _public(request: RequestView) -> DraftRequest:
    return DraftRequest(request.id, request.tokens, request.num_prompt_tokens, request.prediction)


def _evidence(tree: TokenTree, node: int) -> Evidence:
    return {
        token: [
            (_IS_LATER if rank else _IS_FIRST, 1),
            (_LOG_RANK, rank.bit_length() // 2),
            (_FOLLOWS_A_GUESS, node > 0),
        ]
        for rank, token in enumerate(tree.children[node])
    }
