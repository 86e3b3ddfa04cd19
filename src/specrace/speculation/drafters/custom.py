"""A user's drafter, made safe for the loop and legible to the planner."""

from collections.abc import Sequence

from specrace.errors import SpecraceError
from specrace.speculation.drafters.drafter import Budget, Drafter, DraftRequest
from specrace.speculation.planner.odds import Evidence, Odds
from specrace.speculation.tree import TokenTree

# It states no confidence, so a guess is judged by its place in the tree.
_FIRST, _LATER, _LOG_RANK, _BELOW_A_GUESS = range(4)
_PRIOR = [(0.7, 1.0), (-0.7, 1.0), (-1.0, 0.5), (0.3, 0.7)]


class CustomDrafter(Drafter):
    def __init__(self, inner: Drafter, vocab_size: int, *, branches: bool = True) -> None:
        self._inner = inner
        self._branches = branches
        self._vocabulary = range(vocab_size)
        self._odds = Odds(_PRIOR)
        self._proposals: dict[int, tuple[int, TokenTree]] = {}  # with the length of the text that they follow

    def start(self, request: DraftRequest) -> None:
        self._inner.start(request)

    def propose(self, requests: Sequence[DraftRequest], budgets: Sequence[Budget]) -> Sequence[TokenTree]:
        proposed = self._inner.propose(requests, budgets)
        is_sound = isinstance(proposed, Sequence) and all(isinstance(tree, TokenTree) for tree in proposed)
        if not is_sound or len(proposed) != len(requests):
            raise SpecraceError("the drafter's propose() must return a list with one TokenTree per request")
        trees = [self._weighed(self._within(*pair)) for pair in zip(budgets, proposed, strict=True)]
        for request, tree in zip(requests, trees, strict=True):
            tree.tokens[0] = request.tokens[-1]
            self._proposals[request.id] = len(request.tokens), tree
        return trees

    def commit(self, request: DraftRequest) -> None:
        length, tree = self._proposals.pop(request.id)
        node: int | None = 0
        for token in request.tokens[length:]:
            if node is not None:
                self._odds.learn(_evidence(tree, node), token)
                node = tree.children[node].get(token)
        self._inner.commit(request)

    def finish(self, request: DraftRequest) -> None:
        self._proposals.pop(request.id, None)
        self._inner.finish(request)

    def clear_cache(self) -> None:
        self._inner.clear_cache()

    def _within(self, budget: Budget, tree: TokenTree) -> TokenTree:
        nodes = [node for node in range(1, len(tree)) if tree.depths[node] <= budget.max_depth]
        if not self._branches:
            nodes = [node for node in nodes if node == min(tree.children[tree.parents[node]].values())]
        return tree._subtree([node for node in nodes if tree.tokens[node] in self._vocabulary][: budget.max_guesses])

    def _weighed(self, tree: TokenTree) -> TokenTree:
        tree._weights = [1.0] + [0.0] * (len(tree) - 1)
        for node, children in enumerate(tree.children):
            for token, chance in zip(*self._odds.rank(_evidence(tree, node)), strict=True):
                tree._weights[children[token]] = tree._weights[node] * chance
        return tree


def _evidence(tree: TokenTree, node: int) -> Evidence:
    return {
        token: [(_LATER if rank else _FIRST, 1), (_LOG_RANK, rank.bit_length() // 2), (_BELOW_A_GUESS, node > 0)]
        for rank, token in enumerate(tree.children[node])
    }
